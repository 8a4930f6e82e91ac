"""The ProcessGroup: torch's own, but it skips the dispatcher unless a hook or mode needs it.

The dispatcher and its hooks cost ten times as much as a small collective.
"""

import os
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import ReduceScatterOptions

from closeranks import _native
from closeranks._native import Collective, Communicator, group_method
from closeranks.torch import _flight_recorder
from closeranks.torch._backend import Backend
from closeranks.torch._calls import profiling, reduction_of
from closeranks.torch._rendezvous import join_within
from closeranks.torch._vendor import VendorHalf
from closeranks.torch._version import TORCH_VERSION
from closeranks.torch._work import Transfer

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_graph_may_wait = c10d._allow_inflight_collective_as_graph_input

# For each method, how many arguments the backend's form of it takes, and the type of the last. If
# its common calls stay in native code, also the collective, and whether its operands are lists.
_METHODS: dict[str, tuple[int, type, Collective | None, bool]] = {
    "allreduce": (2, c10d.AllreduceOptions, Collective.all_reduce, True),
    "allreduce_coalesced": (2, c10d.AllreduceCoalescedOptions, Collective.all_reduce, True),
    "reduce": (2, c10d.ReduceOptions, Collective.reduce, True),
    "broadcast": (2, c10d.BroadcastOptions, Collective.broadcast, True),
    "allgather": (3, c10d.AllgatherOptions, Collective.all_gather, True),
    "allgather_coalesced": (3, c10d.AllgatherOptions, None, False),
    "all_gather_single": (3, c10d.AllgatherOptions, Collective.all_gather, False),
    "all_gather_single_coalesced": (3, c10d.AllgatherOptions, Collective.all_gather, True),
    "gather": (3, c10d.GatherOptions, None, False),
    "gather_single": (3, c10d.GatherOptions, None, False),
    "scatter": (3, c10d.ScatterOptions, None, False),
    "reduce_scatter": (3, ReduceScatterOptions, Collective.reduce_scatter, True),
    "reduce_scatter_single": (3, ReduceScatterOptions, Collective.reduce_scatter, False),
    "reduce_scatter_single_coalesced": (3, ReduceScatterOptions, Collective.reduce_scatter, True),
    "alltoall": (3, c10d.AllToAllOptions, Collective.all_to_all, False),
    "all_to_all_single": (5, c10d.AllToAllOptions, Collective.all_to_all, False),
    "barrier": (1, c10d.BarrierOptions, None, False),
    "send": (3, int, None, False),
    "recv": (3, int, None, False),
    "recv_anysource": (2, int, None, False),
}


def _plain(arguments: Iterable[Any]) -> bool:
    """Whether there is nothing here but ordinary CPU tensors and integers, in lists or not."""
    for argument in arguments:
        kind = type(argument)
        if kind is list:
            if not _plain(argument):
                return False
        elif kind is not int and not (kind in _PLAIN and argument.is_cpu):
            return False
    return True


def _refuse_devices(arguments: Iterable[Any]) -> None:
    """torch's own error would name no backend."""
    for argument in arguments:
        if type(argument) is list:
            _refuse_devices(argument)
        elif isinstance(argument, torch.Tensor) and argument.device.type not in ("cpu", "meta"):
            kind = argument.device.type
            raise RuntimeError(
                f"the closeranks backend takes CPU tensors, but this one is on {kind}; give the "
                f'group a backend for it too, as in "cpu:closeranks,{kind}:nccl"'
            )


def _complete_and_call_again(binding: Any, group: "Group", args: Any, kwargs: Any) -> Any:
    """torch's binding turns a short form into the backend's form, and calls the group with that."""
    return binding(group, *args, **kwargs)


def _transfer_method(name: str, general: Callable[..., Any]) -> Callable[..., Any]:
    """Start a common send or recv at once, since the general way costs more than the transfer."""
    start = getattr(Communicator, name)

    def method(self: "Group", *args: Any, **kwargs: Any) -> Any:
        match args:
            case (list([tensor]) as tensors, int(peer), int(tag)) if (
                type(tensor) in _PLAIN
                and tensor.is_cpu
                and not (
                    kwargs or self._hooked or profiling() or _dispatch_modes() or _graph_may_wait()
                )
            ):
                comm = self._backend.communicator
                return Transfer(start(comm, tensor, peer, tag, async_op=True), tensors, comm)
        return general(self, *args, **kwargs)

    return method


def _method(name: str) -> Callable[..., Any]:
    count, last_type, collective, listed = _METHODS[name]
    inherited = getattr(dist.ProcessGroup, name)
    direct = getattr(Backend, name)
    # Before 2.16 the dispatcher does not pass this one to a backend that is written in Python.
    always_direct = name == "gather_single" and TORCH_VERSION < (2, 16)
    # torch's bindings of these go straight to the dispatcher.
    never_called_again = name in ("allgather_coalesced", "gather_single")

    def method(self: "Group", *args: Any, **kwargs: Any) -> Any:
        if (vendor := self._vendor) is not None:
            if device := vendor.device_among((*args, *kwargs.values())):
                return vendor.call(self, device, name, *args, **kwargs)
            if name == "barrier":
                vendor.wait_for_devices()
        if kwargs and "opts" in kwargs and len(args) == count - 1:
            args = (*args, kwargs.pop("opts"))
        elif never_called_again and not kwargs and len(args) == count - 1:
            args = (*args, last_type())
        complete = len(args) == count and type(args[-1]) is last_type and not kwargs
        if complete:
            watched = self._hooked or profiling() or _dispatch_modes() or _graph_may_wait()
            if always_direct or (not watched and _plain(args[:-1])):
                return direct(self._backend, *args)
        _refuse_devices(args)
        # Before 2.16, torch wraps a Work in one that forwards only wait and get_future.
        latest = self._backend.latest
        works: list[dist.Work] = []
        outer, latest.works = getattr(latest, "works", None), works
        try:
            if complete:
                wrapped = inherited(self, *args)
            else:
                wrapped = _complete_and_call_again(inherited, self, args, kwargs)
        finally:
            latest.works = outer
        if outer is not None:
            outer += works
        return works[-1] if works and TORCH_VERSION < (2, 16) else wrapped

    # pybind11 tells a call to the base class from a new call by the name of the calling function.
    method.__code__ = method.__code__.replace(co_name=name)
    if collective is None:
        return _transfer_method(name, method) if name in ("send", "recv") else method
    return group_method(
        name,
        method,
        *(count, last_type, collective, listed),
        coalesced=name.endswith("_coalesced"),
        none_for_all=name == "allreduce",
        torch_globals=vars(dist.distributed_c10d),
        watchers=(profiling, _dispatch_modes),
        async_watchers=(_graph_may_wait,),
        sum=dist.ReduceOp.SUM,
        reduction_of=reduction_of,
    )


class Group(dist.ProcessGroup):
    def __init__(self, store: c10d.Store, backend: Backend, others: dict[str, str]) -> None:
        """`others` names the vendors' backends that this group has for types of devices."""
        super().__init__(store, backend.rank(), backend.size())
        self._backend, self._store = backend, store
        self._vendor = VendorHalf(others) if others else None
        backend.group = weakref.ref(self)
        self._joins_without_store = False
        self._recorder: Any = None
        # With these settings there are hooks that must see every call.
        self._hooked = _flight_recorder.wanted() or os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        self._hooked |= "cpu" in others
        self._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:
        return self._backend.getBackendName()

    # The base class keeps the rank and size that the group began with.
    def getRank(self) -> int:
        return self._backend._rank

    def getSize(self) -> int:
        return self._backend._size

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks each new group about the device that the job is bound to."""
        kind = torch.device(device).type
        if self._vendor is None or kind not in self._vendor.backends:
            return self._backend
        return self._vendor.backend_for(kind, self._backend)

    def _start_coalescing(self, device: torch.device) -> None:
        if self._vendor is None or device.type not in self._vendor.backends:
            return super()._start_coalescing(device)
        self._vendor.call(self, device, "_start_coalescing", device)
        return None

    def _end_coalescing(self, device: torch.device) -> Any:
        if self._vendor is None or device.type not in self._vendor.backends:
            return super()._end_coalescing(device)
        return self._vendor.call(self, device, "_end_coalescing", device)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: Any = None,
        group_desc: str | None = None,
        device_types: list[torch.device] | None = None,
    ) -> "Group | None":
        """torch's own would make a plain group, which cannot change its members."""
        timeout = timeout or (opts or self._backend.options)._timeout
        if (backend := self._backend.part(ranks, timeout)) is None:
            return None
        others = dict(self._vendor.backends) if self._vendor else {}
        if device_types is not None:
            others = {each.type: others[each.type] for each in device_types if each.type in others}
        group = Group(c10d.PrefixStore(f"{group_name}/", self._store), backend, others)
        group_name = group_name or _native.group_name(backend.communicator)
        group._set_group_name(group_name)
        group._set_group_desc(group_desc or f"{self.group_desc}:split")
        return group

    def _set_group_desc(self, description: str) -> None:
        """Attach the recorder here, in the last call that torch makes on a new group."""
        super()._set_group_desc(description)
        if _flight_recorder.wanted() and self._recorder is None:
            self._recorder = _flight_recorder.attach(self)

    def _stop_recording(self) -> None:
        if self._recorder is not None:
            self._recorder.remove()
            self._recorder = None

    def shutdown(self) -> None:
        self._stop_recording()
        if self._vendor is not None and self._backend.joined:
            self._vendor.drain(self._backend.communicator)
        super().shutdown()

    def abort(self) -> None:
        self._stop_recording()
        super().abort()

    def _join_again(self, timeout: float, elastic: bool | None) -> Communicator | None:
        """An independent communicator of the same ranks, or None if the store is to be used."""
        if not self._joins_without_store:
            return None
        ranks = list(range(self.size()))
        return join_within(self._backend.communicator, ranks, timeout, elastic, as_child=False)

    def register_pre_hook(self, *args: Any, **kwargs: Any) -> None:
        self._hooked = True
        super().register_pre_hook(*args, **kwargs)

    def register_post_hook(self, *args: Any, **kwargs: Any) -> None:
        self._hooked = True
        super().register_post_hook(*args, **kwargs)


for _name in _METHODS:
    setattr(Group, _name, _method(_name))
