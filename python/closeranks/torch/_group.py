"""The ProcessGroup: torch's own, with a short cut past the dispatcher for the commonest calls."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from closeranks._native import Collective, run_flat
from closeranks.torch._backend import Backend, reduction_of
from closeranks.torch._version import TORCH_VERSION

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_profiling = torch._C._autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack

# Settings with which torch attaches hooks that must see every call.
_HOOK_SETTINGS = ("TORCH_DIST_NAN_CHECK", "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def _through_dispatcher(name: str, shortcut: Callable[..., bool] | None = None) -> Any:
    """Make the method `name`: try `shortcut`, else call torch's own and return the backend's Work.

    The wrapper that torch puts round a Work forwards only wait and get_future before torch 2.16.
    """
    inherited = getattr(dist.ProcessGroup, name)

    def method(self: "Group", *args: Any, **kwargs: Any) -> Any:
        if shortcut and not kwargs and self._unobserved() and shortcut(self, args):
            self._backend.calls_made += 1
            return None
        if TORCH_VERSION >= (2, 16):
            return inherited(self, *args, **kwargs)
        latest = self._backend.latest
        latest.work = None
        try:
            wrapped = inherited(self, *args, **kwargs)
            return latest.work or wrapped
        finally:
            vars(latest).pop("work", None)

    # pybind11 tells a call to the base class from a new call by the name of the calling function.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


def _all_reduce(group: "Group", args: tuple[Any, ...]) -> bool:
    match args:
        case (list([tensor]), c10d.AllreduceOptions(asyncOp=False) as opts) if _dense(tensor):
            reduction = reduction_of(opts)
            run_flat(group._communicator, Collective.all_reduce, tensor, tensor, False, *reduction)
            return True
    return False


def _all_gather(group: "Group", args: tuple[Any, ...]) -> bool:
    match args:
        case (output, tensor, c10d.AllgatherOptions(asyncOp=False)) if _dense(output, tensor):
            run_flat(group._communicator, Collective.all_gather, tensor, output, False)
            return True
    return False


def _reduce_scatter(group: "Group", args: tuple[Any, ...]) -> bool:
    match args:
        case (output, tensor, c10d.ReduceScatterOptions(asyncOp=False) as opts) if _dense(
            output, tensor
        ):
            collective = Collective.reduce_scatter
            run_flat(group._communicator, collective, tensor, output, False, *reduction_of(opts))
            return True
    return False


def _dense(*tensors: Any) -> bool:
    for tensor in tensors:  # A generator would double the cost.
        if type(tensor) not in _PLAIN or tensor.is_sparse or not tensor.is_cpu:
            return False
    return True


class Group(dist.ProcessGroup):
    def __init__(self, store: c10d.Store, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        self._communicator = backend.communicator
        self._hooked = any(os.environ.get(name, "0") != "0" for name in _HOOK_SETTINGS)
        self._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:
        return self._backend.getBackendName()

    def register_pre_hook(self, *args: Any, **kwargs: Any) -> None:
        self._hooked = True
        super().register_pre_hook(*args, **kwargs)

    def register_post_hook(self, *args: Any, **kwargs: Any) -> None:
        self._hooked = True
        super().register_post_hook(*args, **kwargs)

    def _unobserved(self) -> bool:
        return not (self._hooked or _profiling() or _dispatch_modes())

    allreduce = _through_dispatcher("allreduce", _all_reduce)
    all_gather_single = _through_dispatcher("all_gather_single", _all_gather)
    reduce_scatter_single = _through_dispatcher("reduce_scatter_single", _reduce_scatter)


if TORCH_VERSION < (2, 16):
    for _name in (
        *("all_gather_single_coalesced", "all_to_all_single", "allgather", "allgather_coalesced"),
        *("allreduce_coalesced", "alltoall", "barrier", "broadcast", "gather"),
        *("recv", "recv_anysource", "reduce", "reduce_scatter", "reduce_scatter_single_coalesced"),
        *("scatter", "send"),
    ):
        setattr(Group, _name, _through_dispatcher(_name))

    # Here the dispatcher does not pass this call to a backend that is written in Python.
    def _gather_single(self: Group, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Any:
        return self._backend.gather_single(output, tensor, opts)

    Group.gather_single = _gather_single  # type: ignore[assignment]
