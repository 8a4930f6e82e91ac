"""Collectives on arrays that live on an accelerator. The native methods hand those calls over."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from closeranks import _native
from closeranks._devices.backend import Operands
from closeranks._devices.context import DeviceContext, DeviceWork
from closeranks._errors import Error
from closeranks._native import Collective, Communicator, DeviceCall

# "meta" has no memory, and the native error says so.
_host_kinds = {"cpu", "meta"}
_explained: set[str] = set()


def treat_cpu_as_device() -> None:
    """For tests: from now on torch's and JAX's CPU arrays go to the device backends."""
    _host_kinds.discard("cpu")
    _native.borrow_cpu_memory(False)


def _operands_type(array: object) -> type[Operands] | None:
    """None unless it is on a device. A framework that is not loaded has made no array."""
    kind: type[Operands]
    if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        from closeranks._devices.torch_operands import TorchOperands as kind
    elif isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
        from closeranks._devices.jax_backend import JaxOperands as kind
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
    metas = operands.meta(x), None if out is None else operands.meta(out)
    call = DeviceCall(comm, collective, operands.kind, *metas, options)
    operands.provide_output(call.output_shape)
    return call, operands


@contextlib.contextmanager
def _rejected_on_error(
    comm: Communicator, collective: Collective, async_op: bool
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _native.reject_call(comm, collective, str(error), async_op)
        raise


def _context_of(comm: Communicator) -> DeviceContext | None:
    context: DeviceContext | None = _native.device_context(comm)
    return context if context is not None and context.epoch == comm.epoch else None


def run(
    comm: Communicator,
    collective: Collective,
    x: Any,
    out: Any,
    options: dict[str, Any],
    async_op: bool,
) -> Any:
    opened = _context_of(comm)
    with _rejected_on_error(comm, collective, async_op):
        call, operands = _prepare(comm, collective, x, out, options)
        context = opened or DeviceContext(
            comm.epoch
        )  # Before the check, in case it gets no threads.
        choice = context.choices.get(operands.kind)
        if choice is not None:
            choice.require_own_device(operands)
    in_background = async_op and choice is not None and operands.may_overlap
    try:
        check = call.check(comm, in_background)
        if not opened:
            context.open(comm)
        choice = choice or context.choose_backend(comm, operands)
        fallback_reason = choice.fallback_reason_for(call)
        work = context.start(
            comm, call, operands, None if fallback_reason else choice.backend, check
        )
    except Error as error:
        if not opened and _context_of(comm) is None:
            context.abandon()
        if not async_op:
            raise
        return DeviceWork.failed(comm, operands, error)
    except (KeyboardInterrupt, SystemExit):
        # Between the waits too, since the other ranks may have passed the check.
        _native.report_own_fault(comm, "was interrupted")
        raise
    # Only now, since a warning can be an error, and the other ranks count on this one.
    if fallback_reason and fallback_reason not in _explained:
        _explained.add(fallback_reason)
        warnings.warn(
            f"closeranks is staging {operands.kind} arrays through host memory, which is slow, "
            f"because {fallback_reason}",
            RuntimeWarning,
            stacklevel=2,
        )
    return work if async_op else operands.output


def hccl_comm_name(comm: Communicator, device: Any) -> str:
    import torch

    from closeranks._devices import hccl

    with _rejected_on_error(comm, Collective.agree, False):
        nothing = torch.empty(0, device=device)
        if not on_device(nothing, None):
            raise ValueError(f"HCCL does not run on the device {device!r}")
    return hccl.name_for(comm, nothing.device)


def connect_vendor(comm: Communicator, device: Any, name: str) -> tuple[DeviceContext, Any]:
    """A collective. Returns the context and a TorchBackend, for a torch group to call directly."""
    import torch

    from closeranks._devices.torch_operands import TorchOperands

    operands = TorchOperands(torch.empty(0, device=device), None)
    operands.kind, operands.backend_name = f"{name} on {device.type}", name
    operands.provide_output([0])
    _native.with_context(comm, f"the first call of {operands.kind}").barrier()
    if (context := _context_of(comm)) is None:
        context = DeviceContext(comm.epoch)
        context.open(comm)
    choice = context.choose_backend(comm, operands)
    if choice.fallback_reason:
        raise RuntimeError(f"{name} cannot connect, because {choice.fallback_reason}")
    return context, choice.backend
