"""The lists of tensors that each collective takes. Each function says what is wrong, if anything.

The messages use Gloo's words, which programs and torch's own tests look for.
"""

from typing import Any

from torch import Tensor

Tensors = list[Tensor]


class InvalidArgument(ValueError, RuntimeError):
    """closeranks raises ValueError, but programs written for Gloo catch a RuntimeError."""


def unlike(tensors: Tensors) -> str | None:
    """For the several tensors of one rank, which count as those of several ranks."""
    if not tensors:
        return "requires non-empty tensor list"
    first = tensors[0]
    for index, tensor in enumerate(tensors[1:], 1):
        for name, own, expected in [
            ("layout", tensor.layout, first.layout),
            ("type", tensor.dtype, first.dtype),
            ("size", tensor.shape, first.shape),
        ]:
            if own != expected:
                return f"invalid tensor {name} at index {index} (expected {expected}, got {own})"
    return None


def unfit_root(opts: Any, size: int, tensors: Tensors | None = None) -> str | None:
    if not 0 <= opts.rootRank < size:
        return f"invalid root rank: the root is {opts.rootRank}, but the ranks are 0 to {size - 1}"
    if tensors is not None and not 0 <= opts.rootTensor < len(tensors):
        return f"invalid root tensor: {opts.rootTensor}, in a list of {len(tensors)}"
    return None


def not_single(tensors: list[Any], what: str = "tensor") -> str | None:
    if len(tensors) != 1:
        return f"requires a single-element {what} list, but got one of {len(tensors)}"
    return None


def unfit_pieces(lists: list[Tensors], side: str, is_root: bool, size: int) -> str | None:
    """For the side of a gather or a scatter that only the root has."""
    if not is_root:
        return f"requires empty {side} on non-root ranks" if any(lists) else None
    if len(lists) == 1 and len(lists[0]) != size:
        return (
            f"Incorrect {side} list size {len(lists[0])}. "
            f"{side.capitalize()} list size should be {size}, for {size} ranks"
        )
    return not_single(lists, side)


def unfit_for_all_gather(outputs: list[Tensors], inputs: Tensors, size: int) -> str | None:
    """Each output lists all the inputs of rank 0, then those of rank 1, and so on."""
    if not inputs:
        return "requires non-empty input tensor list"
    if len(outputs) != len(inputs):
        return "requires input/output tensor lists to have the same length"
    for index, output in enumerate(outputs):
        if len(output) != size * len(inputs):
            return (
                f"invalid output tensor list at index {index}: it has {len(output)} tensors, "
                f"and {size} ranks need {size * len(inputs)}"
            )
    return unlike(inputs)


def unfit_by_rank(by_rank: list[Tensors], inputs: Tensors, size: int) -> str | None:
    if len(by_rank) != size:
        return f"output lists should be equal to world size: got {len(by_rank)} for {size} ranks"
    for rank, row in enumerate(by_rank):
        if len(row) != len(inputs):
            return f"the output list of rank {rank} has {len(row)} tensors for {len(inputs)} inputs"
    return None
