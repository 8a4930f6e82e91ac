"""Has torch's dispatcher pass negated and conjugated views to our backend as they are.

By default it passes a copy, and so loses an output. Other backends still need that copy.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

_KEYS = (torch.DispatchKey.Negative, torch.DispatchKey.Conjugate)
_OPS = """
    allreduce_ allreduce_coalesced_ reduce_ broadcast_ allgather_ allgather_coalesced_
    _allgather_base_ allgather_into_tensor_coalesced_ gather_ gather_into_tensor_ scatter_
    reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ alltoall_ alltoall_base_
    send recv_ recv_any_source_
"""


@functools.cache
def register(is_ours: Callable[[dist.ProcessGroup], bool]) -> torch.library.Library:
    """The kernels last as long as the result, which the cache holds."""

    def kernel(op: Any, default: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves(args)
        group = next(each for each in leaves if isinstance(each, torch.ScriptObject))
        on_cpu = all(each.is_cpu for each in leaves if isinstance(each, torch.Tensor))
        if on_cpu and is_ours(dist.ProcessGroup.unbox(group)):
            return op.redispatch(keys.remove(_KEYS[0]).remove(_KEYS[1]), *args, **kwargs)
        return default.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    for name in _OPS.split():
        op = getattr(torch.ops.c10d, name).default
        for key in _KEYS:
            own = functools.partial(kernel, op, torch.library.get_kernel(op, key))
            library.impl(name, own, key.name, with_keyset=True)  # type: ignore[no-untyped-call]
    return library
