"""The formats that 8-bit training gives to activations, weights and gradients."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any, TypeVar

from closeranks._codecs import Array
from closeranks._quantize import DelayedScaling, Quantized, quantize

_Entry = TypeVar("_Entry")


def _by_role(
    forward: tuple[str, float], backward: tuple[str, float]
) -> dict[str, tuple[str, float]]:
    return {"activations": forward, "weights": forward, "gradients": backward}


# A format and a target. 15 and 224 are HiFloat8's largest values with 3 and 2 mantissa bits.
_RECIPES = {
    "e4m3": _by_role(("e4m3", 448), ("e4m3", 448)),
    "hybrid": _by_role(("e4m3", 448), ("e5m2", 57344)),
    "hif8": _by_role(("hif8", 15), ("hif8", 224)),
}
_TORCH_FLOAT8 = {"e4m3": "torch.float8_e4m3fn", "e5m2": "torch.float8_e5m2"}
_DTYPES = {
    "numpy": {
        "e4m3": "ml_dtypes.float8_e4m3fn",
        "e5m2": "ml_dtypes.float8_e5m2",
        "hif8": "en_dtypes.hifloat8",
    },
    "torch": {**_TORCH_FLOAT8, "hif8": "torch.uint8"},
    "torch_npu": {**_TORCH_FLOAT8, "hif8": "torch_npu.hifloat8"},
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A format for each role: "activations", "weights" and "gradients".

    "e4m3" uses e4m3 for all three, "hybrid" has gradients in e5m2, and "hif8" uses HiFloat8.
    """

    name: str

    def __post_init__(self) -> None:
        _look_up(_RECIPES, self.name, "recipe")

    def format(self, role: str) -> str:
        return _look_up(_RECIPES[self.name], role, "role")[0]

    def target(self, role: str) -> float:
        """What the largest magnitude is scaled to."""
        return _look_up(_RECIPES[self.name], role, "role")[1]

    def quantize(
        self,
        x: Array,
        role: str,
        scaling: str | DelayedScaling = "tensor",
        *,
        seed: int | None = None,
        block: tuple[int, int] | None = None,
        scale_rounding: str | None = None,
    ) -> Quantized[Array]:
        """`closeranks.quantize` with the role's format and target."""
        return quantize(
            x,
            self.format(role),
            scaling,
            target=self.target(role),
            seed=seed,
            block=block,
            scale_rounding=scale_rounding,
        )

    def dtype(self, role: str, framework: str = "torch") -> Any:
        """The role's dtype in "torch", "torch_npu" or "numpy", whose package this imports.

        torch has no HiFloat8 and keeps its codes in uint8. NumPy's dtypes come from ml_dtypes and,
        for HiFloat8, en_dtypes.
        """
        path = _look_up(_DTYPES, framework, "framework")[self.format(role)]
        package, name = path.split(".")
        return getattr(importlib.import_module(package), name)

    def npu_matmul_arguments(self, grouped: bool = False) -> dict[str, Any]:
        """The keyword arguments that tell torch_npu's matrix products that uint8 holds HiFloat8.

        They are for `npu_quant_matmul`, or if `grouped` for `npu_grouped_matmul`. The other
        recipes need none, because their tensors carry their dtypes.
        """
        if self.name != "hif8":
            return {}
        names = ("x_dtype", "weight_dtype") if grouped else ("x1_dtype", "x2_dtype")
        return dict.fromkeys(names, self.dtype("weights", "torch_npu"))


def _look_up(table: Mapping[str, _Entry], name: str, what: str) -> _Entry:
    if name not in table:
        raise ValueError(f"unknown {what} {name!r}; choose from {', '.join(table)}")
    return table[name]
