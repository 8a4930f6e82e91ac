"""Kills ranks of examples/elastic_experts.py in dispatch and combine, and checks every token.

A seed fixes the victims and their timers, but not where the scheduler lets a kill land.
"""

import argparse
import collections
import ctypes
import itertools
import mmap
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

import closeranks as cr
from closeranks.torch.moe import ExpertParallel
from moe_models import EXPERTS, make_model, text_of
from ranks import FORK, job_environment

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
sys.path.append(str(EXAMPLES))

import elastic_experts as example  # noqa: E402

RANKS, PROMPTS, TOKENS = 4, 16, 4
TIME_LIMIT = 30
PLACES = ("between calls", "in dispatch", "in combine")

_LIBC = ctypes.CDLL(None)
_SET_PARENT_DEATH_SIGNAL = 1


class SharedState(ctypes.Structure):
    """Shared with the parent, which sets the fuse and reads the rest, even after the death."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("fuse_ns", "calls_to_spare", "place", "whole_in", "right", "wrong")
    ]


def make_prompt(seed):
    return text_of(seed % 4, seed)[0].tolist()


def greedy_answer(model, prompt, count):
    """By the model's own code, and without a cache."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def kill_self_in(nanoseconds):
    """The kernel's timer needs no thread to be scheduled, so it can hit a call of microseconds."""
    event, timer = (ctypes.c_int * 16)(0, 0, signal.SIGKILL), ctypes.c_void_p()
    assert _LIBC.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert _LIBC.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, 0, nanoseconds), None) == 0


def watched(call, place, state):
    def watched_call(*arguments, **options):
        if state.fuse_ns:
            state.calls_to_spare -= 1
            if state.calls_to_spare == -1:
                kill_self_in(state.fuse_ns)
        state.place = place
        try:
            return call(*arguments, **options)
        finally:
            state.place = 0

    return watched_call


def serve(model, answers, state, variables):
    _LIBC.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    os.environ.update(variables)
    cr.Experts.dispatch = watched(cr.Experts.dispatch, 1, state)
    cr.Experts.combine = watched(cr.Experts.combine, 2, state)
    comm = cr.init(elastic=True)
    nowhere = [[]] * EXPERTS if comm.epoch > 0 else None
    server = example.Server(comm, ExpertParallel(model, comm, replicas=2, placement=nowhere))
    for request in itertools.count(server.member):
        if server.comm.size == RANKS:
            state.whole_in = server.comm.epoch + 1
        tokens = server.generate(make_prompt(request % PROMPTS), TOKENS)
        for token, expected in zip(tokens, answers[request % PROMPTS], strict=True):
            state.right += token == expected
            state.wrong += token != expected
        server.admit()


def run_kills(seed, count):
    """Goes on until `count` kills have landed inside a call, and returns the tally."""
    torch.set_num_threads(1)
    model, rng = make_model("mixtral", num_hidden_layers=2), random.Random(seed)
    answers = [greedy_answer(model, make_prompt(each), TOKENS) for each in range(PROMPTS)]
    tally, ranks = collections.Counter(), []

    def start(**variables):
        state = SharedState.from_buffer(mmap.mmap(-1, ctypes.sizeof(SharedState)))
        process = FORK.Process(target=serve, args=(model, answers, state, shared | variables))
        process.start()
        ranks.append((process, state))

    def reap(process, state):
        process.join()
        ranks.remove((process, state))
        tally.update({"right tokens": state.right, "wrong tokens": state.wrong})

    def await_whole_job():
        deadline = time.monotonic() + TIME_LIMIT
        while len({state.whole_in for _, state in ranks}) > 1 or not ranks[0][1].whole_in:
            assert all(process.is_alive() for process, _ in ranks), "a rank crashed"
            assert time.monotonic() < deadline, "the job did not recover"
            time.sleep(0.005)

    with job_environment(RANKS) as shared:
        try:
            for rank in range(RANKS):
                start(RANK=str(rank), LOCAL_RANK=str(rank))
            await_whole_job()
            while tally["killed in dispatch"] + tally["killed in combine"] < count:
                victim, state = rng.choice(ranks)
                state.calls_to_spare = rng.randrange(4 * TOKENS)
                state.fuse_ns = int(10 ** rng.uniform(4, 6))
                victim.join(TIME_LIMIT)
                assert victim.exitcode == -signal.SIGKILL, f"the victim's end: {victim.exitcode}"
                tally[f"killed {PLACES[state.place]}"] += 1
                reap(victim, state)
                start(RANK="0", LOCAL_RANK="0", CLOSERANKS_JOIN="1")
                await_whole_job()
        finally:
            for process, _ in ranks:
                process.kill()
            for rank in list(ranks):
                reap(*rank)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="that must land in a call (200)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tally = run_kills(arguments.seed, arguments.kills)
    for name, count in sorted(tally.items()):
        print(f"{count:9} {name}")
    return 1 if tally["wrong tokens"] else 0


if __name__ == "__main__":
    sys.exit(main())
