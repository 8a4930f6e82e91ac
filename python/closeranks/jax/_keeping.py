"""Keeps JAX from moving, dropping or repeating calls while it differentiates.

JAX does so according to which values are constant or unused, and those differ between ranks. It has
no hooks for any of this, so its own rules are wrapped. Programs with no calls are left as they are.
"""

import types
from typing import Any

import jax
from jax._src import ad_checkpoint
from jax._src.interpreters import partial_eval
from jax._src.lax.control_flow import loops

from closeranks.jax._call import EFFECT

_pe: Any = partial_eval


def keep_calls_in_place() -> None:
    _keep_in_scans()
    _keep_in_checkpointed_scans()
    _keep_unused_checkpoints()
    _keep_unused_tangents()
    _run_checkpointed_loops_once()


def _keep_in_scans() -> None:
    """JAX moves whatever does not depend on the iteration out of the loop, effects included."""
    hoist: Any = loops._scan_known_hoisting

    def hoist_unless_ours(body: Any, constants: Any, residuals: int, *more: Any) -> Any:
        if EFFECT in body.effects:
            return body, constants, [False] * residuals, []
        return hoist(body, constants, residuals, *more)

    vars(loops)["_scan_known_hoisting"] = hoist_unless_ours


def _keep_in_checkpointed_scans() -> None:
    """The rule for these hoists by itself, so a copy of it gets a split that hoists nothing."""

    def hoist_nothing(body: Any, varying: Any, _instantiate: Any) -> Any:
        constant = [not each for each in varying]
        inputs = [aval for aval, kept in zip(body.in_avals, constant, strict=True) if kept]
        identity = jax.make_jaxpr(lambda *values: values)(*inputs).jaxpr
        unnamed = identity.replace(debug_info=identity.debug_info.with_unknown_names())
        loop = _pe.move_binders_to_front(body, constant)
        return _pe.close_jaxpr(unnamed), loop, [True] * len(body.out_avals), inputs

    rule = _pe.partial_eval_jaxpr_custom_rules[loops.scan_p]
    module = types.SimpleNamespace(**{**vars(_pe), "partial_eval_jaxpr_nounits": hoist_nothing})
    ours = types.FunctionType(rule.__code__, {**rule.__globals__, "pe": module})

    def split(saveable: Any, unknown: Any, instantiated: Any, eqn: Any) -> Any:
        return (ours if EFFECT in eqn.effects else rule)(saveable, unknown, instantiated, eqn)

    _pe.partial_eval_jaxpr_custom_rules[loops.scan_p] = split


def _keep_unused_checkpoints() -> None:
    """JAX drops a checkpoint that uses no input and whose results are unused, effects included."""
    rule = _pe.dce_rules[ad_checkpoint.remat_p]

    def prune(used_outputs: Any, eqn: Any) -> Any:
        used_inputs, pruned = rule(used_outputs, eqn)
        if pruned is None and EFFECT in eqn.effects:
            return [True] * len(eqn.invars), eqn
        return used_inputs, pruned

    _pe.dce_rules[ad_checkpoint.remat_p] = prune


def _keep_unused_tangents() -> None:
    """A cond or a checkpoint whose results are unused would lose its backward calls."""
    new_recipe = _pe.new_eqn_recipe

    def new_kept_recipe(trace: Any, *args: Any, **kwargs: Any) -> Any:
        recipe = new_recipe(trace, *args, **kwargs)
        if EFFECT in recipe.effects:
            trace.effect_handles.append(_pe.EffectHandle(list(recipe.in_tracers), recipe))
        return recipe

    _pe.new_eqn_recipe = new_kept_recipe


def _run_checkpointed_loops_once() -> None:
    """JAX runs a while_loop inside a checkpoint again in the backward pass, effects included."""
    rule = _pe.partial_eval_jaxpr_custom_rules[loops.while_p]

    def split(saveable: Any, unknown: Any, instantiated: Any, eqn: Any) -> Any:
        if EFFECT not in eqn.effects or any(unknown):
            return rule(saveable, unknown, instantiated, eqn)
        saved = [False] * len(eqn.outvars)
        return eqn, None, saved, saved, []

    _pe.partial_eval_jaxpr_custom_rules[loops.while_p] = split
