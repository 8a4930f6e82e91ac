"""The barrier as an operator of torch, so that a graph keeps it between x and x's users."""

import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from closeranks._native import Communicator

# An operator's arguments are tensors and numbers.
_communicators: weakref.WeakValueDictionary[int, Communicator] = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number_of(comm: Communicator) -> int:
    _communicators[id(comm)] = comm
    return id(comm)


def _wait_for_device(x: Tensor) -> None:
    if x.device.type not in ("cpu", "meta", "xla"):
        torch.accelerator.current_stream(x.device).synchronize()


@torch.library.custom_op("closeranks::barrier", mutates_args=())
def _operator(x: Tensor, comm: int, timeout: float | None, table: Tensor | None) -> Tensor:
    if comm not in _communicators:
        raise ValueError("barrier: the communicator of this graph is gone")
    _wait_for_device(x)
    entries = None if table is None else table.tolist()
    _communicators[comm].barrier(timeout, elastic_info=entries)
    return x.clone()


_operator.register_fake(lambda x, *_: torch.empty_like(x))
_operator.register_autograd(lambda _, gradient: (gradient, None, None, None))
# Or the compiler would drop a barrier whose result is unused, and merge two that look alike.
torch._higher_order_ops.effects._register_effectful_op(
    torch.ops.closeranks.barrier.default, torch._higher_order_ops.effects._EffectType.ORDERED
)


def barrier(
    barrier_now: Callable[..., Any],
    comm: Communicator,
    timeout: Any = None,
    *,
    through: Tensor,
    elastic_info: Any = None,
    async_op: Any = False,
) -> Any:
    if not torch.compiler.is_compiling() and get_proxy_mode() is None:
        _wait_for_device(through)
        options = {"elastic_info": elastic_info, "through": through, "async_op": async_op}
        return barrier_now(comm, timeout, **options)
    if async_op:
        raise ValueError("barrier: a traced call cannot have async_op=True")
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if not isinstance(timeout, int | float | None):
        raise TypeError("barrier: a traced timeout is a number of seconds, and not of microseconds")
    table = None if elastic_info is None else torch.as_tensor(elastic_info)
    id(comm)  # Has torch.compile tell communicators apart.
    return _operator(through, _number_of(comm), timeout, table)
