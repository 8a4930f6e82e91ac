"""DDP training that loses a rank and regains one, with no restart and no checkpoint.

    closeranks run -n 3 --respawn examples/elastic_ddp.py

Rank 0 kills itself in the middle of a step. The others run that step again and train on, and the
launcher's replacement joins them. Each step learns from the same batch however many ranks share
it, so the losses are those of a run in which nothing fails.
"""

import os
import signal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from closeranks import RankFailure
from closeranks.torch import communicator, grow, recover

STEPS = 40
FATAL_STEP = 10
# This model would be trained before a replacement had imported torch, so here the ranks wait.
FULL_STRENGTH_STEP = 25
BATCH = 96


def make_learner() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    module = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    return module, torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.8)


def squared_errors(model: torch.nn.Module, step: int, rank: int, size: int) -> torch.Tensor:
    batch = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    x = batch[rank::size]
    errors: torch.Tensor = model(x)[:, 0] - torch.sin(x[:, 0]) - x[:, 1] / 2
    return errors.square()


def share_progress(step: int, optimizer: torch.optim.Optimizer) -> int:
    """Gives newcomers rank 0's step and optimizer state."""
    progress = [(step, optimizer.state_dict())]
    dist.broadcast_object_list(progress, src=0)
    step, state = progress[0]
    optimizer.load_state_dict(state)
    return step


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    full_size = int(os.environ["WORLD_SIZE"])  # From here on it follows the job's size.
    # In a replacement, this waits until the others call grow().
    dist.init_process_group("closeranks")
    torch.manual_seed(0)
    module, optimizer = make_learner()
    model, step = None, 0

    while step < STEPS:
        try:
            missing = full_size - dist.get_world_size() if step == FULL_STRENGTH_STEP else 0
            if model is not None and grow(count=max(missing, 0)):
                say(f"step {step}: a newcomer has joined, making {dist.get_world_size()} ranks")
                model = None
            if model is None:
                step = share_progress(step, optimizer)
                model = DistributedDataParallel(module)  # This copies rank 0's weights.

            rank, size = dist.get_rank(), dist.get_world_size()
            optimizer.zero_grad()
            # DDP averages over the ranks, whose shares of the batch may be uneven.
            loss = squared_errors(model, step, rank, size).sum() * size / BATCH
            if step == FATAL_STEP and communicator().members[rank] == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()  # type: ignore[no-untyped-call]
        except RankFailure as failure:
            recover()
            say(f"step {step}: lost {failure.members}, going on with {dist.get_world_size()} ranks")
            continue
        optimizer.step()
        step += 1
        if step % 5 == 0:
            say(f"step {step}: loss {squared_errors(module, step, 0, 1).mean():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
