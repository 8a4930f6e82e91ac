"""Refuses a torch that cannot host the backend."""

import re

try:
    import torch
except ModuleNotFoundError as missing:
    raise ImportError("closeranks.torch needs torch 2.9 or newer: pip install torch") from missing

TORCH_VERSION = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
HAS_PYTHON_BACKENDS = TORCH_VERSION >= (2, 14)

if TORCH_VERSION < (2, 9):
    raise ImportError(
        f"the closeranks backend needs torch 2.9 or newer, but this is torch {torch.__version__}. "
        "Upgrade torch, or pass its tensors to the communicator from closeranks.init()"
    )
if not torch.distributed.is_available():
    raise ImportError("the closeranks backend needs a torch that was built with torch.distributed")
