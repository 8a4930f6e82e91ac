"""Finds a model's experts, by the layout that they declare to transformers' experts interface."""

from typing import Any

import torch
from torch import nn

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def to_dtype(dtype: torch.dtype | str | None) -> torch.dtype | str:
    """The `dtype` of from_pretrained, as transformers takes it."""
    name = str("auto" if dtype is None else dtype).strip().lower().removeprefix("torch.")
    if name == "auto":
        return name
    found: torch.dtype | None = getattr(torch, name, None)
    if found is None or found not in DTYPES:
        raise ValueError(f"dtype is {dtype!r}, but must be float32, bfloat16, float16 or auto")
    return found


def projections_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def stacked_names(module: Any) -> list[str]:
    """The parameters whose first axis runs over the experts."""
    suffixes = ("", "_bias") if module.has_bias else ("",)
    return [name + suffix for name in projections_of(module) for suffix in suffixes]


def stacked_parameters(modules: dict[str, Any]) -> dict[str, nn.Parameter]:
    return {
        f"{path}.{name}": getattr(module, name)
        for path, module in modules.items()
        for name in stacked_names(module)
    }


def find_experts(model: nn.Module) -> dict[str, Any]:
    """Returns the experts modules by name. Raises ValueError unless all can be converted."""
    found = {
        path: module
        for path, module in model.named_modules()
        if all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed"))
    }
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no module that uses the experts interface of "
            "transformers 5 (use_experts_implementation)"
        )
    for path, module in found.items():
        if obstacle := _obstacle(path, module):
            raise ValueError(f"cannot convert {path or type(module).__name__}: {obstacle}")
    stacked = stacked_parameters(found).values()
    if len(set(stacked)) < len(stacked):
        raise ValueError("cannot convert a model whose layers have tied experts")
    if len(counts := sorted({len(each) for each in stacked})) > 1:
        raise ValueError(f"cannot convert a model whose layers have {counts} experts")
    return found


def _obstacle(path: str, module: nn.Module) -> str | None:
    names = stacked_names(module)
    parameters = dict(module.named_parameters(recurse=False))
    if any(isinstance(getattr(module, name, None), nn.ParameterDict) for name in names):
        return "the model is expert-parallel already"
    if not path:
        return "pass the model that contains the experts"
    if path.endswith(".base_layer") or hasattr(module, "parametrizations"):
        return "LoRA or another adapter changes the experts' weights; merge the adapter first"
    declared = getattr(type(module).forward, "__globals__", {}).get("__name__")
    if declared != "transformers.integrations.moe" or "forward" in vars(module):
        return "a subclass, a kernel, offloading or other parallelism has replaced the forward"
    own = {*parameters, *dict(module.named_buffers(recurse=False))}
    if own != set(names):
        return f"the layout declares {names}, but the module has {sorted(own)}"
    for name in names:
        tensor = getattr(module, name)
        if type(tensor) is not nn.Parameter or tensor.dim() != (2 if "bias" in name else 3):
            return f"{name} is sharded or quantized"
        if tensor.dtype not in DTYPES:
            return f"{name} is {tensor.dtype}, and not float32, bfloat16 or float16"
        if tensor.device.type not in ("cpu", "meta"):
            return f"{name} is on {tensor.device}, and not on the CPU"
    return None
