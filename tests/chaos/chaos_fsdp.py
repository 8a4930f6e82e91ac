"""Kills random ranks of an FSDP2 job with AdamW, which regrows to its size before each step.

The job must end with the same bits as an undisturbed one. Each round kills a rank in forward,
backward or a save, and often a second one in the recovery or the load that follows.
"""

import argparse
import collections
import gc
import hashlib
import os
import random
import signal
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import closeranks as cr
from _closeranks_entry_points import on_torch_import
from closeranks.torch import Snapshot, grow, recover
from ranks import FORK, job_environment
from torch_jobs import run_elastic

SIZE = 4
LIMIT = 60
PHASES = ["joining", "forward", "backward", "optimizer", "save", "recovery", "build", "load"]
NOT_ADMITTED = 3


class Board:
    """What the driver and the ranks share. A slot is a process and its replacements."""

    def __init__(self):
        self.phases, self.ranks = FORK.RawArray("i", SIZE), FORK.RawArray("i", SIZE)
        self.steps, self.last_step = FORK.RawArray("i", SIZE), FORK.RawValue("i", 2**30)
        self.digests = [FORK.RawArray("c", 64) for _ in range(SIZE)]


def build():
    torch.manual_seed(0)
    widths = [(13, 50), (50, 3), (3, 29)]  # Some shards are uneven, and some are empty.
    blocks = [
        torch.nn.Sequential(torch.nn.Linear(*each), torch.nn.Tanh(), torch.nn.Dropout(0.2))
        for each in widths
    ]
    model, mesh = torch.nn.Sequential(*blocks), init_device_mesh("cpu", (SIZE,))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def digest_of(model, optimizer):
    tensors = [*model.parameters()]
    tensors += [optimizer.state[each][key] for each in tensors for key in ("exp_avg", "exp_avg_sq")]
    whole = b"".join(each.detach().full_tensor().numpy().tobytes() for each in tensors)
    return hashlib.sha256(whole).hexdigest()


def train(snapshot, board, slot):
    def enter(phase):
        board.ranks[slot], board.phases[slot] = dist.get_rank(), PHASES.index(phase)

    enter("recovery")
    while dist.get_world_size() < SIZE:
        grow(count=SIZE - dist.get_world_size(), timeout=LIMIT)
    enter("build")
    model, optimizer = build()
    torch.manual_seed(1 + dist.get_rank())
    own = f"random{dist.get_rank()}"
    state = {"model": model, "optimizer": optimizer, "step": 0, own: torch.get_rng_state()}
    enter("load")
    snapshot.load(state)
    torch.set_rng_state(state[own])
    while cr.torch.communicator().agree(state["step"] < board.last_step.value):
        enter("forward")
        x = torch.randn(5, 13)
        loss = (model(x) - x.sum(1, keepdim=True).sin()).square().mean()
        enter("backward")
        loss.backward()
        enter("optimizer")
        optimizer.step()
        optimizer.zero_grad()
        state |= {"step": state["step"] + 1, own: torch.get_rng_state()}
        enter("save")
        snapshot.save(state)
        board.steps[slot] = state["step"]
    return digest_of(model, optimizer)


def run_rank(board, slot, environment):
    gc.freeze()
    os.environ.update(environment, RANK=str(slot), LOCAL_RANK=str(slot), CLOSERANKS_ELASTIC="1")
    on_torch_import()  # This process was forked with torch imported already.
    try:
        dist.init_process_group("closeranks")
    except cr.RankFailure:  # A member has died in the middle of this rank's admission.
        os._exit(NOT_ADMITTED)
    snapshot = Snapshot(copies=2)
    while True:
        try:
            board.digests[slot].value = train(snapshot, board, slot).encode()
            os._exit(0)
        except cr.RankFailure:
            board.phases[slot] = PHASES.index("recovery")
            recover()


class Job:
    def __init__(self, environment):
        self.board, self.environment, self.kills = Board(), environment, collections.Counter()
        self.processes = [self.start(slot, environment) for slot in range(SIZE)]

    def start(self, slot, environment):
        self.board.phases[slot] = self.board.steps[slot] = 0
        (process := FORK.Process(target=run_rank, args=(self.board, slot, environment))).start()
        return process

    def replace(self, slot):
        self.processes[slot] = self.start(slot, self.environment | {"CLOSERANKS_JOIN": "1"})

    def wait_until(self, condition):
        deadline = time.monotonic() + LIMIT
        while not condition():
            for slot, process in enumerate(self.processes):
                if process.exitcode == NOT_ADMITTED:
                    self.replace(slot)
                else:
                    assert not process.exitcode, f"a rank ended with {process.exitcode}"
            assert time.monotonic() < deadline, [PHASES[each] for each in self.board.phases]
            time.sleep(0.0002)

    def kill(self, slot, phase, chance, unless=lambda: False):
        self.wait_until(lambda: PHASES[self.board.phases[slot]] == phase or unless())
        time.sleep(chance.uniform(0, 0.002))
        os.kill(self.processes[slot].pid, signal.SIGKILL)
        self.processes[slot].join()
        self.kills[PHASES[self.board.phases[slot]]] += 1
        self.kills["as rank 0"] += self.board.ranks[slot] == 0
        self.replace(slot)

    def disturb(self, kills, chance):
        def has_stepped():
            return min(self.board.steps) > step

        step = 0
        while kills > 0:
            self.wait_until(has_stepped)
            first, second = chance.sample(range(SIZE), 2)
            self.kill(first, chance.choice(["forward", "backward", "save"]), chance)
            step, kills = max(self.board.steps), kills - 1
            if kills > 0 and chance.random() < 0.7:
                self.kill(second, chance.choice(["recovery", "load"]), chance, has_stepped)
                step, kills = max(self.board.steps), kills - 1
        self.wait_until(has_stepped)

    def finish(self):
        """Returns the number of steps, and each rank's digest of the model and the optimizer."""
        self.board.last_step.value = 0
        self.wait_until(lambda: all(each.exitcode == 0 for each in self.processes))
        return self.board.steps[0], [each.value.decode() for each in self.board.digests]


def run(kills, seed):
    """Returns how many kills landed in each phase."""
    with job_environment(SIZE) as environment:
        job = Job(environment)
        try:
            job.disturb(kills, random.Random(seed))
            steps, digests = job.finish()
        finally:
            for process in job.processes:
                process.kill()
                process.join()
    calm = Board()
    calm.last_step.value = steps
    expected = run_elastic(SIZE, lambda rank: train(Snapshot(), calm, rank), timeout=LIMIT + steps)
    assert digests == expected, f"other bits than an undisturbed job's after {steps} steps"
    return job.kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("The same bits after these kills:", dict(run(arguments.kills, arguments.seed)))
