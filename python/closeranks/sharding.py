"""Helpers for tensors that are sharded over a group. They take NumPy arrays and torch tensors.

Given no group, they use the current mesh's tensor-parallel one, or with `expert` its expert-tp one.
"""

import math as _math
import sys as _sys
import typing as _typing
import warnings as _warnings

from closeranks import _mesh, _native
from closeranks._native import Communicator

__all__ = ["fold", "gather_flat", "group_name", "split_flat", "tensor_parallel_group"]

_Array = _typing.TypeVar("_Array")
_has_warned = False


def tensor_parallel_group(
    group: Communicator | None = None, *, expert: bool = False
) -> Communicator | None:
    """Return `group`, else the current mesh's "tp" or "etp", else None.

    The first time that it falls back on the mesh, the mesh's rank 0 warns.
    """
    return _look_up(group, expert, stacklevel=3)


def split_flat(
    x: _Array, group: Communicator | None = None, *, copy: bool = False, expert: bool = False
) -> _Array:
    """Return this rank's chunk of flattened `x`: a view, or with `copy` a new array.

    It is not a collective. A length that the ranks cannot share equally is a ValueError.
    """
    whole = _checked(x)
    count = _math.prod(whole.shape)
    start, length = _native.equal_share(count, _require_group(group, expert))
    flat = whole.reshape(count) if copy else _view(whole, [count], "pass copy=True")
    chunk = flat[start : start + length]
    if copy:
        chunk = chunk.clone() if _is_instance(chunk, "torch", "Tensor") else chunk.copy()
    return _typing.cast(_Array, chunk)


def gather_flat(
    chunk: _Array, group: Communicator | None = None, *, expert: bool = False
) -> _Array:
    """A collective that undoes split_flat: return all ranks' chunks as one flat array."""
    whole: _typing.Any = _require_group(group, expert).all_gather(chunk)
    return _typing.cast(_Array, whole.reshape(-1))


def fold(x: _Array, ndim: int = 2) -> _Array:
    """Return a view of `x` in `ndim` dims, with the leading ones folded into one.

    If `x` has fewer, leading dims of extent 1 are added.
    """
    whole = _checked(x)
    shape = _native.folded_shape(list(whole.shape), ndim)
    return _typing.cast(_Array, _view(whole, shape, "pass a contiguous copy"))


def group_name(group: Communicator | None = None, *, expert: bool = False) -> str:
    """Return a name that is the same on all ranks of the communicator, and never changes.

    No other communicator has it, not even the one that shrink() or grow() returns.
    """
    return _native.group_name(_require_group(group, expert))


def _look_up(group: Communicator | None, expert: bool, stacklevel: int) -> Communicator | None:
    global _has_warned
    mesh = _mesh.current()
    if group is not None or mesh is None:
        return group
    axis = "etp" if expert else "tp"
    if mesh._rank == 0 and not _has_warned:
        _has_warned = True
        message = f'no group was given, so closeranks uses mesh["{axis}"] of the current mesh'
        _warnings.warn(message, stacklevel=stacklevel)
    return mesh[axis]


def _require_group(group: Communicator | None, expert: bool) -> Communicator:
    """For the public functions to call directly, so that the warning points at their caller."""
    found = _look_up(group, expert, stacklevel=4)
    if found is None:
        raise ValueError("no group was given, and there is no current closeranks.Mesh")
    if not isinstance(found, Communicator):
        raise TypeError(
            f'group must be a Communicator, such as mesh["tp"], not {type(found).__name__}'
        )
    return found


def _is_instance(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(_sys.modules.get(module), name, ()))


def _checked(x: _typing.Any) -> _typing.Any:
    if not (hasattr(x, "shape") and hasattr(x, "reshape")):
        raise TypeError(f"x must be a NumPy array or a torch tensor, not {type(x).__name__}")
    _native.check_storage(x)
    # A matrix keeps two dims however it is reshaped.
    return x.A if _is_instance(x, "numpy", "matrix") else x


def _view(x: _typing.Any, shape: list[int], advice: str) -> _typing.Any:
    """As reshape, but it never copies in silence, which would lose the caller's writes."""
    if _is_instance(x, "torch", "Tensor"):
        try:
            return x.view(shape)
        except RuntimeError as error:
            raise _no_view(x, shape, advice) from error
    reshaped = x.reshape(shape)
    writes_matter = _is_instance(x, "numpy", "ndarray") and x.size > 0
    if writes_matter and not _sys.modules["numpy"].may_share_memory(x, reshaped):
        raise _no_view(x, shape, advice)
    return reshaped


def _no_view(x: _typing.Any, shape: list[int], advice: str) -> ValueError:
    return ValueError(
        f"the strides of x, of shape {tuple(x.shape)}, allow no view as {tuple(shape)}; {advice}"
    )
