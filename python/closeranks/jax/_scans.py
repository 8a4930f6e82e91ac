"""Keeps calls inside a scan that is differentiated.

JAX moves whatever does not depend on the iteration out of such a loop, effects included. A barrier
would then run once, and so would a broadcast on just those ranks that pass it a constant.
"""

from typing import Any

from jax._src.lax.control_flow import loops
from jax.extend.core import Effect


def keep_in_scans(effect: Effect) -> None:
    """Switch that off for loops that have `effect`. JAX has no hook for it."""
    hoist: Any = loops._scan_known_hoisting

    def hoist_unless_ours(body: Any, constants: Any, residuals: int, *more: Any) -> Any:
        if effect in body.effects:
            return body, constants, [False] * residuals, []
        return hoist(body, constants, residuals, *more)

    vars(loops)["_scan_known_hoisting"] = hoist_unless_ours
