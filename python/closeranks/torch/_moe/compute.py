"""Runs a layer's local experts on the rows that a dispatch has brought."""

from typing import Any

import torch
from torch import Tensor

from closeranks.torch._moe.layout import projections_of

# grouped_mm takes only rows of a multiple of this many bytes.
_ALIGNMENT = 16
# Where oneDNN lacks a dtype, torch multiplies row by row. From this many rows for each expert, it
# is faster to widen each matrix to float32.
_ROWS_TO_WIDEN = 4


def run_experts(module: Any, rows: Tensor, counts: Tensor, local_experts: list[int]) -> Tensor:
    """Also on no rows, or autograd could prune this rank's part of a backward collective."""
    if not local_experts:
        return rows
    up, down = projections_of(module)
    ends = counts.cumsum(0, dtype=torch.int32)
    hidden = _project(module, up, rows, counts, ends)
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    outputs = _project(module, down, hidden, counts, ends)
    if getattr(module, "has_post_expert_norm", False):
        ids = torch.tensor(local_experts).repeat_interleave(counts)
        outputs = module._apply_post_expert_norm(outputs, ids)
    return outputs.to(rows.dtype)


def _project(module: Any, name: str, rows: Tensor, counts: Tensor, ends: Tensor) -> Tensor:
    weights = getattr(module, name).stacked()
    weights = weights if module.is_transposed else weights.mT
    aligned = all(size * weights.itemsize % _ALIGNMENT == 0 for size in weights.shape[1:])
    rows = rows.to(weights.dtype).contiguous()
    autocast = torch.is_autocast_enabled("cpu")
    slow = len(rows) >= _ROWS_TO_WIDEN * len(weights) and _lacks_kernels(weights.dtype)
    if slow and not (autocast or torch.is_grad_enabled()):  # Autograd would keep each wide matrix.
        result = _multiply_in_float32(rows, weights, counts)
    elif aligned and not autocast:  # Autocast does not cover grouped_mm.
        result = torch.nn.functional.grouped_mm(rows, weights, offs=ends)
    else:
        result = torch.cat(
            list(map(torch.mm, torch.split(rows, counts.tolist()), weights.unbind()))
        )
    if module.has_bias:
        result = result + getattr(module, f"{name}_bias").stacked().repeat_interleave(counts, 0)
    return result


def _lacks_kernels(dtype: torch.dtype) -> bool:
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    # A torch without oneDNN has no such operators.
    ask = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return name is not None and not (ask and ask())


def _multiply_in_float32(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Rounds once, as torch's own product of narrow floats does."""
    wide = torch.empty_like(weights[0], dtype=torch.float32)
    pieces = zip(torch.split(rows, counts.tolist()), weights.unbind(), strict=True)
    return torch.cat(
        [(own.float() @ wide.copy_(matrix)).to(rows.dtype) for own, matrix in pieces if len(own)]
    )
