"""Kills random ranks of an FSDP2 or DDP job with AdamW, which regrows to its size before each step.

The job must end with the weights of one process, and with the bits of an undisturbed job. Each
round kills a rank in forward, backward or a save, and often a second one in the
recovery or the load that follows.
"""

import argparse
import collections
import gc
import os
import random
import signal
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import closeranks as cr
from _closeranks_entry_points import on_torch_import
from closeranks.torch import Snapshot, grow, recover
from ranks import FORK, job_environment
from torch_jobs import BESIDE_GLOO, run_elastic

SIZE = 4
LIMIT = 60
PHASES = ["joining", "forward", "backward", "optimizer", "save", "recovery", "build", "load"]
NOT_ADMITTED = 3
# Some shards are uneven, and some are empty.
WIDTHS = [(13, 50), (50, 3), (3, 29)]
PARAMETERS = sum((inputs + 1) * outputs for inputs, outputs in WIDTHS)


class Board:
    """What the driver and the ranks share. A slot is a process and its replacements."""

    def __init__(self, backend, wrapper):
        self.backend, self.wrapper = backend, wrapper
        self.phases, self.ranks = FORK.RawArray("i", SIZE), FORK.RawArray("i", SIZE)
        self.steps, self.last_step = FORK.RawArray("i", SIZE), FORK.RawValue("i", 2**30)
        self.weights = [FORK.RawArray("d", 3 * PARAMETERS) for _ in range(SIZE)]


def build(wrapper):
    torch.manual_seed(0)
    blocks = [
        torch.nn.Sequential(torch.nn.Linear(*each), torch.nn.Tanh(), torch.nn.Dropout(0.2))
        for each in WIDTHS
    ]
    model = torch.nn.Sequential(*blocks).double()
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    elif wrapper == "fsdp":
        mesh = init_device_mesh("cpu", (SIZE,))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def weights_of(model, optimizer):
    tensors = [*model.parameters()]
    tensors += [optimizer.state[each][key] for each in tensors for key in ("exp_avg", "exp_avg_sq")]
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]
    return torch.cat([each.detach().flatten() for each in whole]).tolist()


def loss_of(model):
    x = torch.randn(5, 13, dtype=torch.float64)
    return (model(x) - x.sum(1, keepdim=True).sin()).square().mean()


def train_one_process(steps):
    (model, optimizer), randoms = build(None), []
    for rank in range(SIZE):
        randoms.append(torch.manual_seed(1 + rank).get_state())
    for _ in range(steps):
        for rank in range(SIZE):
            torch.set_rng_state(randoms[rank])
            (loss_of(model) / SIZE).backward()
            randoms[rank] = torch.get_rng_state()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model, optimizer)


def train(snapshot, board, slot):
    def enter(phase):
        board.ranks[slot], board.phases[slot] = dist.get_rank(), PHASES.index(phase)

    enter("recovery")
    while dist.get_world_size() < SIZE:
        grow(count=SIZE - dist.get_world_size(), timeout=LIMIT)
    enter("build")
    model, optimizer = build(board.wrapper)
    torch.manual_seed(1 + dist.get_rank())
    own = f"random{dist.get_rank()}"
    state = {"model": model, "optimizer": optimizer, "step": 0, own: torch.get_rng_state()}
    enter("load")
    snapshot.load(state)
    torch.set_rng_state(state[own])
    while cr.torch.communicator().agree(state["step"] < board.last_step.value):
        enter("forward")
        loss = loss_of(model)
        enter("backward")
        loss.backward()
        enter("optimizer")
        optimizer.step()
        optimizer.zero_grad()
        state |= {"step": state["step"] + 1, own: torch.get_rng_state()}
        enter("save")
        snapshot.save(state)
        board.steps[slot] = state["step"]
    weights = weights_of(model, optimizer)
    dist.barrier()
    return weights


def run_rank(board, slot, environment):
    gc.freeze()
    os.environ.update(environment, RANK=str(slot), LOCAL_RANK=str(slot), CLOSERANKS_ELASTIC="1")
    on_torch_import()  # This process was forked with torch imported already.
    try:
        dist.init_process_group(board.backend)
    except cr.RankFailure:  # A member has died in the middle of this rank's admission.
        os._exit(NOT_ADMITTED)
    snapshot = Snapshot(copies=2)
    while True:
        try:
            board.weights[slot][:] = train(snapshot, board, slot)
            os._exit(0)
        except cr.RankFailure:
            board.phases[slot] = PHASES.index("recovery")
            recover()


class Job:
    def __init__(self, environment, board):
        self.board, self.environment, self.kills = board, environment, collections.Counter()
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
        """Returns the number of steps, and each rank's weights and moments."""
        self.board.last_step.value = 0
        self.wait_until(lambda: all(each.exitcode == 0 for each in self.processes))
        return self.board.steps[0], [list(each) for each in self.board.weights]


def run(kills, seed, backend="closeranks", wrapper="fsdp"):
    """Returns how many kills landed in each phase."""
    with job_environment(SIZE) as environment:
        job = Job(environment, Board(backend, wrapper))
        try:
            job.disturb(kills, random.Random(seed))
            steps, weights = job.finish()
        finally:
            for process in job.processes:
                process.kill()
                process.join()
    torch.testing.assert_close(weights, [train_one_process(steps)] * SIZE, rtol=0, atol=1e-9)
    if backend == "closeranks":  # A vendor's order of summing is its own.
        calm = Board(backend, wrapper)
        calm.last_step.value = steps
        same = run_elastic(SIZE, lambda rank: train(Snapshot(), calm, rank), timeout=LIMIT + steps)
        assert weights == same, f"other bits than an undisturbed job's after {steps} steps"
    return job.kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--wrapper", choices=["fsdp", "ddp"], default="fsdp")
    parser.add_argument("--backend", choices=["closeranks", BESIDE_GLOO], default="closeranks")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("The weights are right after these kills:", dict(run(**vars(arguments))))
