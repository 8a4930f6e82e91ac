"""Collective communication for tensor- and expert-parallel models."""

import importlib as _importlib
import sys as _sys
import typing as _typing
from collections import abc as _abc

from closeranks import _native, _through, sharding  # noqa: F401 (_through extends barrier)
from closeranks._bootstrap import bootstrap
from closeranks._errors import Error, Evicted, Mismatch, RankFailure, Timeout
from closeranks._mesh import Mesh
from closeranks._native import Batch, Communicator, Experts, Work, __version__

if _typing.TYPE_CHECKING:
    from closeranks import formats
    from closeranks._quantize import quantize

__all__ = [
    "Batch",
    "Communicator",
    "Error",
    "Evicted",
    "Experts",
    "Mesh",
    "Mismatch",
    "RankFailure",
    "Timeout",
    "Work",
    "__version__",
    "bootstrap",
    "formats",
    "init",
    "quantize",
    "sharding",
]


def init(
    timeout: float = 600,
    elastic: bool | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    all_gather: _abc.Callable[[bytes], _abc.Iterable[bytes] | bytes] | None = None,
) -> Communicator:
    """Join all ranks of the job, and return a new communicator over them.

    The job is torch.distributed's if that is initialised, else the one that the launcher's
    variables describe, else this process alone. `timeout` is how many seconds any call,
    this one included, may wait without progress. If `elastic`, each collective succeeds on all
    survivors or on none; the default is CLOSERANKS_ELASTIC. With CLOSERANKS_JOIN=1 this process is
    a newcomer, and waits until the running job admits it in `grow()`.

    A program that has its own ranks passes `rank`, `size` and `all_gather`, and needs no launcher,
    store or variable. `all_gather(data)` returns every rank's `data`, in rank order. It is called
    at most twice, and `timeout` cannot end it.
    """
    if rank is not None and size is not None and all_gather is not None:
        return _native.join_by_callback(rank, size, all_gather, timeout, elastic)
    if rank is not None or size is not None or all_gather is not None:
        raise TypeError("init takes rank, size and all_gather together, or none of them")
    distributed = _sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        from closeranks import _torch_store

        return _torch_store.join_default_group(timeout, elastic)
    return _native.join_job(timeout, elastic)


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The frameworks are optional and slow to import, so their adapters load on first use.
        if name in ("jax", "ray", "torch"):
            return _importlib.import_module(f"closeranks.{name}")
        # These import NumPy, which the launcher should not wait for.
        if name == "formats":
            return _importlib.import_module("closeranks.formats")
        if name == "quantize":
            return _importlib.import_module("closeranks._quantize").quantize
        raise AttributeError(f"module 'closeranks' has no attribute {name!r}")
