"""Collectives on arrays that live on an accelerator. The native methods hand those calls over."""

import sys
import warnings
from typing import Any

from closeranks import _native
from closeranks._devices.engine import Operands
from closeranks._devices.lane import DeviceWork, Lane
from closeranks._errors import Error
from closeranks._native import Collective, Communicator, DeviceCall

# "meta" has no memory, and the native error says so.
_host_kinds = {"cpu", "meta"}
_explained: set[str] = set()


def treat_cpu_as_device() -> None:
    """For tests: from now on this process sends torch's and JAX's CPU arrays to the engines."""
    _host_kinds.discard("cpu")
    _native.borrow_cpu_memory(False)


def _operands_type(array: object) -> type[Operands] | None:
    """None unless it is on a device. A framework that is not loaded has made no array."""
    kind: type[Operands]
    if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        from closeranks._devices.torch_operands import TorchOperands as kind
    elif isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
        from closeranks._devices.jax_engine import JaxOperands as kind
    else:
        return None
    platform = kind.platform_of(array)
    return None if platform is None or platform in _host_kinds else kind


def on_device(x: object, out: object) -> bool:
    return bool(_operands_type(x) or _operands_type(out))


def _prepare(
    comm: Communicator, collective: Collective, x: Any, out: Any, options: dict[str, Any]
) -> tuple[DeviceCall, Operands]:
    if x is None and collective is Collective.broadcast and options["root"] != comm.rank:
        x = out
    kind = _operands_type(x)
    if kind is None:
        raise TypeError(f"out is on a device, so x must be there too, but is {type(x).__name__}")
    operands = kind(x, out)
    outlines = operands.outline(x), None if out is None else operands.outline(out)
    call = DeviceCall(comm, collective, operands.kind, *outlines, options)
    operands.provide_output(call.output_shape)
    return call, operands


def _lane_of(comm: Communicator) -> Lane | None:
    lane: Lane | None = _native.device_lane(comm)
    return lane if lane is not None and lane.epoch == comm.epoch else None


def run(
    comm: Communicator,
    collective: Collective,
    x: Any,
    out: Any,
    options: dict[str, Any],
    async_op: bool,
) -> Any:
    opened = _lane_of(comm)
    try:
        call, operands = _prepare(comm, collective, x, out, options)
        lane = opened or Lane(comm.epoch)  # Before the check, in case it gets no threads.
        route = lane.routes.get(operands.kind)
        if route is not None:
            route.require_own_device(operands)
    except Exception as error:
        _native.reject_call(comm, collective, str(error), async_op)
        raise
    in_background = async_op and route is not None and operands.may_overlap
    try:
        check = call.check(comm, in_background)
        if not opened:
            lane.open(comm)
        route = route or lane.find_route(comm, operands)
        obstacle = route.obstacle_to(call)
        work = lane.start(comm, call, operands, None if obstacle else route.engine, check)
    except Error as error:
        if not opened and _lane_of(comm) is None:
            lane.abandon()
        if not async_op:
            raise
        return DeviceWork.failed(comm, operands, error)
    except (KeyboardInterrupt, SystemExit):
        # Between the waits too, since the other ranks may have passed the check.
        _native.report_own_fault(comm, "was interrupted")
        raise
    # Only now, since a warning can be an error, and the other ranks count on this one.
    if obstacle and obstacle not in _explained:
        _explained.add(obstacle)
        warnings.warn(
            f"closeranks is staging {operands.kind} arrays through host memory, which is slow, "
            f"because {obstacle}",
            RuntimeWarning,
            stacklevel=2,
        )
    return work if async_op else operands.output


def hccl_comm_name(comm: Communicator, device: Any) -> str:
    import torch

    from closeranks._devices.torch_engine import TorchEngine

    try:
        nothing = torch.empty(0, device=device)
        if not on_device(nothing, None):
            raise ValueError(f"HCCL does not run on the device {device!r}")
    except Exception as error:
        _native.reject_call(comm, Collective.all_reduce, str(error), False)
        raise
    comm.all_reduce(nothing)
    route = _native.device_lane(comm).routes[nothing.device.type]
    assert isinstance(route.engine, TorchEngine)
    if route.obstacle or route.engine.name != "hccl":
        reason = route.obstacle or f"the engine is {route.engine.name}"
        raise Error(f"these ranks have no HCCL communicator, because {reason}")
    return route.engine.hccl_comm_name()
