"""closeranks as a backend of torch.distributed.

`torch.distributed.init_process_group("closeranks")` finds it without this import.
"""

from closeranks.torch import _private_names  # noqa: F401, I001 (checks torch before the rest needs it)

import functools
from typing import TYPE_CHECKING, Any

from _closeranks_entry_points import register_backend as _register
from closeranks.torch import moe, parallel
from closeranks.torch._communicator import communicator
from closeranks.torch._device_mesh import device_mesh
from closeranks.torch._version import HAS_PYTHON_BACKENDS

if TYPE_CHECKING or HAS_PYTHON_BACKENDS:
    from closeranks.torch._compression import (
        compress_all_gather,
        compress_ddp,
        compress_reduce_scatter,
    )
    from closeranks.torch._recovery import grow, recover
    from closeranks.torch._registry import replace_gloo
else:
    from closeranks.torch._older_torch import refuse as _refuse

    _names = "compress_all_gather compress_ddp compress_reduce_scatter grow recover replace_gloo"
    _names += " make_elastic"
    globals().update({name: functools.partial(_refuse, name) for name in _names.split()})

if TYPE_CHECKING:
    from closeranks.torch._snapshot.snapshot import Snapshot, SnapshotLost
    from closeranks.torch._trainer import make_elastic

__all__ = [
    "Snapshot",
    "SnapshotLost",
    "communicator",
    "compress_all_gather",
    "compress_ddp",
    "compress_reduce_scatter",
    "device_mesh",
    "grow",
    "make_elastic",
    "moe",
    "parallel",
    "recover",
    "replace_gloo",
]

_register()


def __getattr__(name: str) -> Any:
    """These import torch's checkpoint package, which takes a second that most jobs can save."""
    if name == "make_elastic":
        from closeranks.torch._trainer import make_elastic

        return make_elastic
    if name not in ("Snapshot", "SnapshotLost"):
        raise AttributeError(f"module 'closeranks.torch' has no attribute {name!r}")
    from closeranks.torch._snapshot import snapshot

    return getattr(snapshot, name)
