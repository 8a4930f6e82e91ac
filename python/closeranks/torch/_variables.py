"""Keeps torchrun's variables true, since frameworks read them in place of the default group."""

import os
import sys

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
    # Accelerate has read them once, for all its objects, and the Trainer asks Accelerate.
    if accelerate := sys.modules.get("accelerate.state"):
        for kind in (accelerate.PartialState, accelerate.AcceleratorState):
            if kind._shared_state.get("backend"):
                kind._shared_state.update(num_processes=job.size, process_index=job.rank)
                kind._shared_state["local_process_index"] = job.local_rank
