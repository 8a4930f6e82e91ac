"""Notes in a call what JAX's transformations do to it without asking the call's own rules.

The ranks compare these notes, so that a call never pairs with one made for another purpose.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import ad_util, core, util
from jax._src.interpreters import ad, batching
from jax._src.lax.control_flow import conditionals

from closeranks.jax._call import CONSTANT, EFFECT, Call

_Mark = Callable[[Call], Call]

# A function that is jitted inside a rule must be traced anew outside it, as with this context.
_custom_backward: Any = jax.make_user_context(())  # type: ignore[no-untyped-call]


def derivation_so_far() -> tuple[str, ...]:
    """For a call that the program makes now."""
    steps: tuple[str, ...] = _custom_backward.value
    return steps


def mark_transformed_calls() -> None:
    _mark_constants(ad.JVPTrace)
    _mark_constants(ad.LinearizeTrace)
    _mark_custom_backward_passes()
    _mark_mapped_conds()


def _mark_constants(trace_type: Any) -> None:
    """JAX skips what has no tangent, so the next derivative out could pass for this one."""
    process = trace_type.process_primitive

    def process_marked(trace: Any, primitive: Any, tracers: Any, params: Any, /) -> Any:
        if any(map(_holds_calls, params.values())) and all(
            _is_constant(trace, tracer) for tracer in tracers
        ):
            params = _marked_params(params, _held_constant)
        return process(trace, primitive, tracers, params)

    trace_type.process_primitive = process_marked


def _is_constant(trace: Any, value: Any) -> bool:
    primal, tangent = trace.to_primal_tangent_pair(value)
    return type(tangent) is ad_util.Zero and not isinstance(primal, jax.Ref)


def _mark_custom_backward_passes() -> None:
    transpose = ad.primitive_transposes[ad.custom_lin_p]

    def transpose_marked(*args: Any, **params: Any) -> Any:
        with _custom_backward(("in the backward pass of a custom_vjp",)):
            return transpose(*args, **params)

    ad.primitive_transposes[ad.custom_lin_p] = transpose_marked


def _mark_mapped_conds() -> None:
    """A rank whose predicate is mapped runs all branches, and another rank only one."""
    batch = batching.fancy_primitive_batchers[conditionals.cond_p]

    def batch_marked(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
        if dims[0] is not None:
            params = _marked_params(params, _in_every_branch)
        return batch(axis, operands, dims, **params)

    batching.fancy_primitive_batchers[conditionals.cond_p] = batch_marked


def _held_constant(call: Call) -> Call:
    return call.derived(CONSTANT)


def _in_every_branch(call: Call) -> Call:
    return call.mapped("in a cond whose predicate is mapped")


def _holds_calls(param: Any) -> bool:
    if type(param) is tuple:
        return any(map(_holds_calls, param))
    if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
        return EFFECT in param.effects
    return isinstance(param, Call)


def _marked_params(params: dict[str, Any], mark: _Mark) -> dict[str, Any]:
    return {name: _marked(param, mark) for name, param in params.items()}


def _marked(param: Any, mark: _Mark) -> Any:
    if not _holds_calls(param):
        return param
    if isinstance(param, tuple):
        return tuple(_marked(each, mark) for each in param)
    return mark(param) if isinstance(param, Call) else _marked_jaxpr(param, mark)


# Cached, since JAX finds a compiled program by the identity of its jaxpr.
@util.weakref_lru_cache
def _marked_jaxpr(jaxpr: Any, mark: _Mark) -> Any:
    if not isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(jaxpr=_marked_jaxpr(jaxpr.jaxpr, mark))
    eqns = [_marked_eqn(eqn, mark) for eqn in jaxpr.eqns]
    return jaxpr.replace(eqns=eqns)  # type: ignore[no-untyped-call]


def _marked_eqn(eqn: Any, mark: _Mark) -> Any:
    # A derivative never looks inside a function that has a rule of its own.
    if mark is _held_constant and eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return eqn
    return eqn.replace(params=_marked_params(eqn.params, mark))
