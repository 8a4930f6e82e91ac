"""Random programs give Gloo's values. TORCH_PROGRAMS=FIRST:END chooses other seeds."""

import collections
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._C import _distributed_c10d as c10d

from torch_jobs import run_job
from torch_programs import COALESCED, KINDS, STEPS, Program

SEEDS = range(*map(int, os.environ.get("TORCH_PROGRAMS", "0:40").split(":")))
# Gloo is right on contiguous tensors that share memory in these calls, since it works on a copy.
COPIED_BY_GLOO = ["all_gather", "all_gather_several", "reduce_scatter_single", *COALESCED]


def chunks(tensors, count):
    return [tensors[start : start + count] for start in range(0, len(tensors), count)]


def start(step, group, inputs, outputs, async_op):
    """Makes the step's call. Returns a list of its Works."""
    kind, common = step.kind, {"group": group, "async_op": async_op}
    size, place, root = group.size(), group.rank(), step.members[step.root]
    reducing = {"op": step.op} if "reduce" in kind else {}
    if kind in ("all_reduce", "broadcast", "reduce"):
        roots = [] if kind == "all_reduce" else [root]
        return [getattr(dist, kind)(outputs[0], *roots, **reducing, **common)]
    if kind in ("all_gather_single", "reduce_scatter_single"):
        return [getattr(dist, kind)(outputs[0], inputs[0], **reducing, **common)]
    if kind in COALESCED and kind != "all_gather_coalesced":
        with dist._coalescing_manager(group, async_ops=async_op) as manager:
            for tensors in zip(*filter(None, [outputs, inputs]), strict=True):
                getattr(dist, kind.removesuffix("_coalesced"))(*tensors, **reducing, group=group)
        return manager.works
    match kind:
        case "all_reduce_several":
            return [group.allreduce(outputs, step.op)]
        case "broadcast_several":
            options = c10d.BroadcastOptions()
            options.rootRank, options.rootTensor = step.root, step.root_tensor
            return [group.broadcast(outputs, options)]
        case "all_gather_several":
            return [group.allgather([outputs] * len(inputs), inputs)]
        case "all_gather_coalesced":
            return [group.allgather_coalesced(chunks(outputs, len(inputs)), inputs)]
        case "all_gather":
            return [dist.all_gather(outputs, inputs[0], **common)]
        case "gather":
            return [dist.gather(inputs[0], outputs or None, root, **common)]
        case "scatter":
            return [dist.scatter(outputs[0], inputs or None, root, **common)]
        case "reduce_scatter":
            return [dist.reduce_scatter(outputs[0], inputs, step.op, **common)]
        case "all_to_all":
            return [dist.all_to_all(outputs, inputs, **common)]
        case "all_to_all_single":
            splits = [row[place] for row in step.splits], step.splits[place]
            return [dist.all_to_all_single(outputs[0], inputs[0], *splits, **common)]
        case "ring" if size > 1:
            before, after = step.members[place - 1], step.members[(place + 1) % size]
            sending = dist.isend(inputs[0].clone(), after, group)
            return [dist.irecv(outputs[0], before, group), sending]
        case "functional":
            gathered = functional.all_reduce(inputs[0].contiguous(), "max", group)
            outputs[0].copy_(functional.wait_tensor(gathered))
    return []


def tensors_of(step, arenas, rank):
    sides = (step.inputs[rank], step.outputs[rank])
    return [[view.of(arenas[step.arena]) for view in side] for side in sides]


def run_on_gloo(program, groups, rank):
    """One call at a time. Gloo is wrong on strided tensors, so it gets copies of those."""
    arenas = program.arenas(rank)
    for step in program.steps:
        if rank not in step.members or step.flaw:
            continue
        inputs, outputs = tensors_of(step, arenas, rank)
        plain = all(each.is_contiguous() and not each.is_neg() for each in inputs + outputs)
        given = [inputs, outputs]
        if not (plain and step.kind in COPIED_BY_GLOO and len(inputs + outputs) > 1):
            given = [[torch.empty(x.shape, dtype=x.dtype).copy_(x) for x in side] for side in given]
        for work in start(step, groups[step.members], *given, True):
            work.wait()
        # Gloo's reduce also spoils the tensors of the other ranks.
        if given[1] is not outputs and (step.kind != "reduce" or rank == step.members[step.root]):
            # Outputs that overlap must be written in Gloo's order, which here is rank by rank.
            rounds = len(step.members) if step.kind == "all_gather_single_coalesced" else 1
            for piece in range(rounds):
                for output, result in zip(outputs, given[1], strict=True):
                    output.tensor_split(rounds)[piece].copy_(result.tensor_split(rounds)[piece])
        if step.manner.startswith("callback"):
            callback(arenas[step.arena])
    return arenas


def callback(arena):
    arena.copy_(arena.roll(1))


class Run:
    """Runs a program on closeranks, and waits for a call only once the program depends on it."""

    def __init__(self, program, groups, rank):
        self.groups, self.rank = groups, rank
        self.arenas = program.arenas(rank)
        self.refused = set()
        # For each arena: the group whose calls may queue up on it, and how to end those calls.
        self.owners = [None] * len(self.arenas)
        self.pending = [[] for _ in self.arenas]
        for index, step in enumerate(program.steps):
            if rank in step.members:
                self.attempt(index, step, lambda index=index, step=step: self.take(index, step))
        for arena in range(len(self.arenas)):
            self.settle(arena)

    def attempt(self, index, step, action):
        try:
            action()
        except (RuntimeError, ValueError) as error:
            if not step.flaw:
                raise AssertionError(f"step {index} is refused: {step}") from error
            self.refused.add(index)

    def settle(self, arena):
        while self.pending[arena]:
            self.attempt(*self.pending[arena].pop())

    def take(self, index, step):
        group, arena = self.groups[step.members], self.arenas[step.arena]
        queues = step.kind not in ("ring", "functional")
        if not queues or self.owners[step.arena] is not group:
            self.settle(step.arena)
        with_callback = step.manner.startswith("callback")
        self.owners[step.arena] = group if queues and not with_callback else None
        works = []
        try:
            tensors = tensors_of(step, self.arenas, self.rank)
            works = start(step, group, *tensors, step.manner != "blocking")
        finally:
            end = self.ending(step, group, [work for work in works if work is not None], arena)
            self.pending[step.arena].append((index, step, end))

    def ending(self, step, group, works, arena):
        def wait():
            for work in works:
                work.wait()

        def poll():
            while not all(work.is_completed() for work in works):
                time.sleep(0.0001)
            wait()

        def after_the_later_call(future):
            future.wait()
            later.wait()
            callback(arena)

        if step.manner == "poll":
            return poll
        if step.manner == "future":
            futures = [work.get_future() for work in works]
            return lambda: [future.wait() for future in futures]
        if step.manner == "drop" and step.kind != "ring" and not step.flaw:
            works.clear()
            return dist.barrier(group, async_op=True).wait
        if not step.manner.startswith("callback") or step.flaw:
            return wait
        if not works:
            callback(arena)
            return wait
        first = works[0].get_future()
        later = first if step.manner == "callback" else dist.barrier(group, True).get_future()
        first.add_done_callback(after_the_later_call)
        return wait


@pytest.mark.timeout(60 + 2 * len(SEEDS))
@pytest.mark.parametrize(("size", "transport"), [(3, "auto"), (2, "auto"), (3, "tcp")])
def test_random_programs_give_the_values_of_gloo(size, transport):
    def body(rank):
        torch.set_num_threads(1)
        ours, gloo = (
            {each: dist.new_group(each, backend=backend) for each in members}
            for backend in ("closeranks", "gloo")
        )
        ours[members[0]] = dist.group.WORLD
        counts = collections.Counter()
        for seed in SEEDS:
            program = Program(seed * 10 + size + (5 if transport == "tcp" else 0), members)
            own = {index: step for index, step in enumerate(program.steps) if rank in step.members}
            run = Run(program, ours, rank)
            assert run.refused == {index for index, step in own.items() if step.flaw}, seed
            for actual, expected in zip(run.arenas, run_on_gloo(program, gloo, rank), strict=True):
                assert torch.equal(actual, expected), f"seed {seed} gives other values"
            counts.update("refused" if step.flaw else step.kind for step in own.values())
        dist.barrier()
        return counts

    members = [tuple(range(size)), (0, size - 1)[: size - 1], tuple(range(1, size))]
    env = {"CLOSERANKS_TRANSPORT": transport, "GLOO_SOCKET_IFNAME": "lo"}
    counts = run_job(size, body, env=env, timeout=50 + 2 * len(SEEDS))[-1]
    assert all(counts[kind] for kind in KINDS), counts
    assert 0 < counts["refused"] < 0.04 * STEPS * len(SEEDS), counts
