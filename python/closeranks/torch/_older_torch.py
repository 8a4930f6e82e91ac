"""The backend on torch 2.9 to 2.13, whose Backend class cannot be extended in Python.

The group takes all calls itself. It has no dispatcher, and cannot change its members.
"""

import functools
import weakref
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from closeranks import _native, _torch_store
from closeranks.torch import _callback_thread
from closeranks.torch._calls import Calls

NAME = "closeranks"
# For each method, that of Calls, its number of arguments, and the type of the last.
_METHODS: dict[str, tuple[str, int, type]] = {
    "allreduce": ("allreduce", 2, c10d.AllreduceOptions),
    "allreduce_coalesced": ("allreduce_coalesced", 2, c10d.AllreduceCoalescedOptions),
    "reduce": ("reduce", 2, c10d.ReduceOptions),
    "broadcast": ("broadcast", 2, c10d.BroadcastOptions),
    "allgather": ("allgather", 3, c10d.AllgatherOptions),
    "allgather_coalesced": ("allgather_coalesced", 3, c10d.AllgatherOptions),
    "_allgather_base": ("all_gather_single", 3, c10d.AllgatherOptions),
    "allgather_into_tensor_coalesced": ("all_gather_single_coalesced", 3, c10d.AllgatherOptions),
    "gather": ("gather", 3, c10d.GatherOptions),
    "scatter": ("scatter", 3, c10d.ScatterOptions),
    "reduce_scatter": ("reduce_scatter", 3, c10d.ReduceScatterOptions),
    "_reduce_scatter_base": ("reduce_scatter_single", 3, c10d.ReduceScatterOptions),
    "reduce_scatter_tensor_coalesced": (
        "reduce_scatter_single_coalesced",
        3,
        c10d.ReduceScatterOptions,
    ),
    "alltoall": ("alltoall", 3, c10d.AllToAllOptions),
    "alltoall_base": ("all_to_all_single", 5, c10d.AllToAllOptions),
    "barrier": ("barrier", 1, c10d.BarrierOptions),
    "send": ("send", 3, int),
    "recv": ("recv", 3, int),
    "recv_anysource": ("recv_anysource", 2, int),
}
# torch also lets these take one tensor in place of a list.
_OF_LISTS = ("allreduce", "allgather", "reduce_scatter")


def refuse(what: str, *_arguments: Any, **_options: Any) -> NoReturn:
    raise RuntimeError(
        f"closeranks needs torch 2.14 or newer for {what}, and not {torch.__version__}"
    )


class Group(dist.ProcessGroup):
    def __init__(self, joined: _native.Communicator, timeout: timedelta, name: str) -> None:
        super().__init__(joined.rank, joined.size)
        self._backend, self._name, self._description = (
            Calls(joined.rank, joined.size, timeout),
            name,
            "",
        )
        self._backend.communicator, self._backend.group = joined, weakref.ref(self)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_sequence_number_for_group(self) -> int:
        return self._backend.calls_made

    def abort(self) -> None:
        _native.abort(self._backend.communicator)

    def shutdown(self) -> None:
        self._backend.communicator.close()
        _callback_thread.finish(self._backend.communicator)

    def _get_backend(self, device: torch.device) -> Any:
        return self

    _device_types = property(lambda _: [torch.device("cpu")])
    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    supports_splitting = supports_coalescing = supports_shrinking = False
    split_group = staticmethod(functools.partial(refuse, "split_group"))


def _forward(name: str, target: str, count: int, last_type: type) -> None:
    def method(self: Group, *args: Any, **kwargs: Any) -> Any:
        is_short = name in _OF_LISTS and any(type(each) is not list for each in args[: count - 1])
        if len(args) == count - 1 and set(kwargs) <= {"opts"} and not is_short:
            args = (*args, kwargs.pop("opts") if kwargs else last_type())
        if kwargs or len(args) != count or type(args[-1]) is not last_type:
            return _complete_and_call_again(name, self, args, kwargs)
        return getattr(self._backend, target)(*args)

    setattr(Group, name, method)


def _complete_and_call_again(name: str, group: Group, args: Any, kwargs: Any) -> Any:
    return getattr(dist.ProcessGroup, name)(group, *args, **kwargs)


for _name, _details in _METHODS.items():
    _forward(_name, *_details)
    # torch 2.13 has some under their newer names too.
    _forward(_details[0], *_details)


def create(options: Any, frame: Any) -> Group:
    """`frame` is that of torch's caller, which alone knows the other backends of the group."""
    if len(set(frame.f_locals["backend_config"].get_device_backend_map().values())) > 1:
        refuse("a group that mixes backends")
    if _native.join_requested():
        refuse("CLOSERANKS_JOIN")
    ranks = list(options.global_ranks_in_group or range(options.group_size))
    joined = _torch_store.join(options.store, options.group_rank, ranks, options.timeout)
    return Group(joined, options.timeout, options.group_id)


def communicator(group: dist.ProcessGroup | None = None) -> _native.Communicator:
    """Return the communicator behind a torch group, by default the whole job's."""
    group = group or dist.distributed_c10d._get_default_group()
    if not isinstance(group, Group):
        raise ValueError("the group does not run on closeranks, or this rank is not a member")
    return group._backend.communicator
