"""The JAX primitives behind the collectives: their shapes, lowering, derivatives and batching."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, dispatch
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, batching, mlir

from closeranks import _native
from closeranks._errors import Error
from closeranks._native import Collective
from closeranks.jax._call import EFFECT, UNMAPPED, Call
from closeranks.jax._failures import checked
from closeranks.jax._keeping import keep_calls_in_place
from closeranks.jax._marking import mark_transformed_calls
from closeranks.jax._order import Uses, keep_program_order

_TARGET = "closeranks_collective"
_LINEAR_OPS = ("sum", "avg", "premul_sum")


def _output_of(x: Any, *, call: Call) -> tuple[Any, set[Effect]]:
    return x.update(shape=tuple(call.plan(x)[1]), weak_type=False), {EFFECT}


def _lower(context: Any, *operands: Any, call: Call, **options: Any) -> Any:
    token = [core.abstract_token]
    with_token = context.replace(
        avals_in=[*token, *context.avals_in], avals_out=[*token, *context.avals_out]
    )
    data = () if call.collective == Collective.barrier else context.avals_in
    plan = np.array(call.plan(*data)[0], np.int64)
    context.module_context.add_keepalive(Uses(call.communicator))
    lowering: Any = jax.ffi.ffi_lowering(_TARGET, has_side_effect=True, **options)
    after, *results = lowering(with_token, context.tokens_in.get(EFFECT), *operands, plan=plan)
    context.set_tokens_out(mlir.TokenSet({EFFECT: after}))
    return results


def _lower_barrier(context: Any, *through: Any, call: Call) -> Any:
    """The values are operands and results of the call, so XLA moves neither side across it."""
    same = {index: index for index in range(1, 1 + len(through))}
    return _lower(context, *through, call=call, operand_output_aliases=same)


def _refuse_platform(context: Any, *_operands: Any, call: Call) -> NoReturn:
    raise Error(
        f"closeranks.jax.{call.collective.name} runs on the CPU, but this program is for "
        f"{', '.join(context.module_context.platforms)}: use jax.lax's collectives there, or "
        "set JAX_PLATFORMS=cpu"
    )


def _jvp(primals: Any, tangents: Any, *, call: Call) -> tuple[Any, Any]:
    if call.op not in _LINEAR_OPS:
        raise TypeError(
            f"{call.collective.name} with op={call.op!r} has no derivative; "
            "pass it jax.lax.stop_gradient(x)"
        )
    # A rank whose input is constant makes no call for the derivative, and must not go unnoticed.
    primal = collective_p.bind(*primals, call=call.derived("whose input is differentiated"))
    return primal, collective_p.bind(*tangents, call=call.derived("on tangents"))


_ADJOINTS = {
    Collective.all_reduce: Collective.all_reduce,
    Collective.broadcast: Collective.all_reduce,
    Collective.all_gather: Collective.reduce_scatter,
    Collective.reduce_scatter: Collective.all_gather,
    Collective.all_to_all: Collective.all_to_all,
}


def _transpose(cotangent: Any, _x: Any, *, call: Call) -> list[Any]:
    if call.op not in _LINEAR_OPS:
        raise TypeError(f"{call.collective.name} with op={call.op!r} is not linear")
    keeps_average = call.op == "avg" and call.collective == Collective.all_reduce
    adjoint = dataclasses.replace(
        call.derived(f"in the backward pass of {call.collective.name}"),
        collective=_ADJOINTS[call.collective],
        op="avg" if keeps_average else "sum",
        factor=None,
        root=0,
        input_splits=call.output_splits,
        output_splits=call.input_splits,
    )
    # A rank that made no use of the result still takes part, since its peers may have.
    if isinstance(cotangent, ad.Zero):
        cotangent = ad.instantiate_zeros(cotangent)  # type: ignore[no-untyped-call]
    result = collective_p.bind(cotangent, call=adjoint)
    if call.collective == Collective.broadcast:
        return [jnp.where(call.rank == call.root, result, 0)]
    if call.factor is not None:
        return [result * float(call.factor)]
    return [result / call.size if call.op == "avg" and not keeps_average else result]


def _batch(axis: Any, operands: Any, dims: Any, *, call: Call) -> tuple[Any, int | None]:
    if dims[0] is None:
        return collective_p.bind(*operands, call=call.mapped(UNMAPPED)), None
    shifted = dataclasses.replace(
        call.mapped(f"mapped by vmap over {axis.size}"),
        dim=call.dim + 1 if call.dim >= 0 else call.dim,
    )
    return collective_p.bind(jnp.moveaxis(operands[0], dims[0], 0), call=shifted), 0


def _new_primitive(name: str, lower: Any = _lower) -> Any:
    primitive: Any = Primitive(name)
    primitive.def_impl(checked(functools.partial(dispatch.apply_primitive, primitive)))
    mlir.register_lowering(primitive, _refuse_platform)
    mlir.register_lowering(primitive, lower, platform="cpu")
    return primitive


jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(), platform="cpu")

collective_p = _new_primitive("closeranks")
collective_p.def_effectful_abstract_eval(_output_of)
ad.primitive_jvps[collective_p] = _jvp
ad.primitive_transposes[collective_p] = _transpose
batching.fancy_primitive_batchers[collective_p] = _batch

barrier_p = _new_primitive("closeranks_barrier", _lower_barrier)
barrier_p.multiple_results = True
barrier_p.def_effectful_abstract_eval(lambda *through, call: (through, {EFFECT}))
ad.primitive_jvps[barrier_p] = lambda primals, tangents, call: (
    barrier_p.bind(*primals, call=call),
    list(tangents),
)
batching.primitive_batchers[barrier_p] = lambda through, dims, call: (
    barrier_p.bind(*through, call=call),
    dims,
)

keep_calls_in_place()
mark_transformed_calls()
keep_program_order()
