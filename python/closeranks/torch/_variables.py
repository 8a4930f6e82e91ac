"""Keeps torchrun's variables true, since frameworks read them in place of the default group."""

import os

import torch

from closeranks import _native


def rewrite(job: _native.Communicator) -> None:
    """GROUP_RANK and GROUP_WORLD_SIZE stay, because they count launchers."""
    _native.keep_launch()
    values = dict.fromkeys(("RANK", "ROLE_RANK"), job.rank)
    values |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), job.size)
    # Programs choose their device by LOCAL_RANK, and a survivor keeps its device.
    if torch.accelerator.device_count() == 0:
        values |= {"LOCAL_RANK": job.local_rank, "LOCAL_WORLD_SIZE": job.local_size}
    os.environ.update({name: str(value) for name, value in values.items() if name in os.environ})
