"""DeepSpeed's shared-memory all-reduce. Run as a script, this has DeepSpeed compile it."""

import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from closeranks import Communicator
from harness.peers import BUILD

HOME = BUILD / "deepspeed"
# What its vector_kernel_level() must be for each type. Below that, DeepSpeed itself calls Gloo.
NEEDS = {"float32": (1, "AVX2"), "bfloat16": (2, "AVX-512BW")}


def load() -> Any:
    sys.path.insert(0, str(HOME))
    os.environ["PATH"] += f"{os.pathsep}{HOME / 'bin'}"
    os.environ |= {"DS_ACCELERATOR": "cpu", "TORCH_EXTENSIONS_DIR": str(HOME / "extensions")}
    os.environ["TRITON_CACHE_DIR"] = str(HOME / "triton")
    builders = importlib.import_module("deepspeed.ops.op_builder.cpu")
    return builders.ShareMemCommBuilder().load(verbose=False)


def start(comm: Communicator) -> dict[str, str]:
    """Readies torch.ops.deepspeed. Returns why it cannot take a type, for those that it cannot."""
    if not (HOME / ".ready").exists():
        return dict.fromkeys(NEEDS, "`make bench-peers` has not built it")
    module = load()
    os.environ["LOCAL_SIZE"] = str(comm.size)
    job = f"{os.getuid()}_{os.environ['MASTER_ADDR']}_{os.environ['MASTER_PORT']}"
    comm.barrier()
    try:
        module.initialize(comm.size, comm.rank)
        comm.barrier()
    finally:
        # It would leave these 66 MiB behind.
        with contextlib.suppress(FileNotFoundError):
            Path(f"/dev/shm/deepspeed_allreduce_buffer_{job}_{comm.rank}").unlink()
    return {
        dtype: f"its kernel needs {instructions}, and on this CPU DeepSpeed calls Gloo instead"
        for dtype, (level, instructions) in NEEDS.items()
        if module.vector_kernel_level() < level
    }


if __name__ == "__main__":
    load()
