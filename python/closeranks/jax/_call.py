"""A collective as JAX's programs hold it: its arguments and its effect."""

import dataclasses
from datetime import timedelta
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import effects
from jax.extend.core import Effect

from closeranks import _native
from closeranks._native import Collective

# What a vmap or a derivative has done to a call if it had no effect on it.
UNMAPPED = "left unmapped by vmap"
CONSTANT = "held constant"


@dataclasses.dataclass(frozen=True)
class Call:
    """A collective's arguments. It holds no communicator, which JAX's caches would keep alive."""

    communicator: int
    rank: int
    size: int
    collective: Collective
    op: str = "sum"
    factor: float | None = None
    wire: str | None = None
    dim: int = 0
    root: int = 0
    input_splits: tuple[int, ...] | None = None
    output_splits: tuple[int, ...] | None = None
    timeout: float | timedelta | None = None
    elastic_info: tuple[int, ...] | None = None
    # The rest is in words, which the ranks compare and a Mismatch shows.
    pytree: str = ""
    mappings: tuple[str, ...] = ()  # what each vmap has done to it, from the innermost
    derivation: tuple[str, ...] = ()  # the same for each derivative

    @property
    def context(self) -> str:
        """Empty for the program's own call on one array, which pairs with a method's."""
        steps = (*_up_to_last(self.mappings, UNMAPPED), *_up_to_last(self.derivation, CONSTANT))
        words = ", ".join(filter(None, (self.pytree, *steps)))
        return words and f"a call {words}"

    def mapped(self, step: str) -> "Call":
        return dataclasses.replace(self, mappings=(*self.mappings, step))

    def derived(self, step: str) -> "Call":
        return dataclasses.replace(self, derivation=(*self.derivation, step))

    def plan(self, x: Any = None) -> tuple[list[int], list[int]]:
        """Check the call on an input like `x`. Return it encoded, and its output's shape."""
        if x is None:
            return _native.xla_plan(self, (), "uint8", 1)
        if jnp.issubdtype(x.dtype, jax.dtypes.extended):
            raise TypeError(f"x holds {x.dtype}; for random keys pass jax.random.key_data(x)")
        if jax.dtypes.itemsize_bits(x.dtype) % 8:
            raise TypeError(f"x holds {x.dtype}, whose elements are not whole bytes")
        return _native.xla_plan(self, x.shape, x.dtype.name, x.dtype.itemsize)


def _up_to_last(steps: tuple[str, ...], idle: str) -> tuple[str, ...]:
    """An idle step matters only in that it tells which of the outer ones is which."""
    return _up_to_last(steps[:-1], idle) if steps[-1:] == (idle,) else steps


class CollectiveEffect(Effect):
    """One for all communicators: ranks that reorder the calls of two would wait for each other."""

    def __repr__(self) -> str:
        return "closeranks"


EFFECT: CollectiveEffect = CollectiveEffect()
for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _kinds.add_type(CollectiveEffect)
