"""Random torch.distributed programs. All ranks make the same one from its seed.

Every tensor is a view of one of a few arenas, at a place and with strides that differ by rank. So
tensors often share memory, on some ranks only, and a stray write shows in the arena.
"""

import math
import random
from dataclasses import dataclass, field

import torch
from torch.distributed import ReduceOp

STEPS = 12
# Only ops whose result does not depend on the order of the ranks. Integers wrap round.
_WHOLE = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.BXOR, ReduceOp.BOR]
OPS = {
    torch.int64: _WHOLE,
    torch.int32: _WHOLE,
    torch.uint8: _WHOLE,
    torch.float64: [ReduceOp.SUM, ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX],
    torch.float32: [ReduceOp.MIN, ReduceOp.MAX],
    torch.bfloat16: [ReduceOp.MIN, ReduceOp.MAX],
}
IN_PLACE = ["all_reduce", "broadcast", "reduce"]
SEVERAL = ["all_reduce_several", "broadcast_several", "all_gather_several"]
COALESCED = [
    "all_reduce_coalesced",
    "all_gather_coalesced",
    "all_gather_single_coalesced",
    "reduce_scatter_single_coalesced",
]
KINDS = [
    *IN_PLACE,
    *SEVERAL,
    *COALESCED,
    *COALESCED,
    "all_gather",
    "all_gather_single",
    "gather",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_single",
    "all_to_all",
    "all_to_all_single",
    "ring",
    "functional",
]
MANNERS = ["blocking", "wait", "poll", "future", "callback", "callback_waits", "drop"]


@dataclass
class View:
    offset: int
    shape: tuple
    strides: tuple
    negated: bool = False

    def of(self, arena):
        view = arena.as_strided(self.shape, self.strides, self.offset)
        return torch._neg_view(view) if self.negated else view


@dataclass
class Step:
    kind: str
    members: tuple
    arena: int
    manner: str
    op: ReduceOp
    root: int  # Within the group.
    root_tensor: int = 0
    splits: list = None  # splits[source][destination]
    # By global rank. A call that works in place has no inputs.
    inputs: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)
    flaw: str = None  # If set, one rank's arguments are such that the call must be refused.


class Program:
    def __init__(self, seed, groups):
        """`groups` lists the members of each group, the whole job first."""
        self._random = random.Random(seed)
        self._scale = self._random.choice([1, 1, 1, 1, 40, 2500])
        self._contiguous = self._random.random() < 0.4
        self.seed = seed
        self.dtypes = self._random.choices(list(OPS), k=3)
        self.length = 4 * 6 * len(groups[0]) * self._scale
        self.steps = [self._step(groups) for _ in range(STEPS)]

    def arenas(self, rank):
        generator = torch.Generator().manual_seed(self.seed * 100 + rank)
        return [torch.randperm(self.length, generator=generator).to(each) for each in self.dtypes]

    def _step(self, groups):
        choice = self._random.choice
        members, arena = choice([groups[0], *groups]), choice([0, 0, 1, 2])
        op, root = choice(OPS[self.dtypes[arena]]), self._random.randrange(len(members))
        step = Step(choice(KINDS), members, arena, choice(MANNERS), op, root)
        shapes = [self._shape() for _ in range(self._random.randint(1, 5))]
        copies = self._random.randint(2, 3)
        step.root_tensor = self._random.randrange(copies)
        step.splits = [[self._random.randint(0, 3) * self._scale for _ in members] for _ in members]
        for place, rank in enumerate(members):
            inputs, outputs = _shapes_of(step, place, shapes, copies)
            made = []
            step.outputs[rank] = [self._view(shape, arena, made) for shape in outputs]
            step.inputs[rank] = [self._view(shape, arena, made, True) for shape in inputs]
        if self._random.random() < 0.06:
            self._spoil(step)
        return step

    def _shape(self):
        rows = self._random.choice([0, 1, 1, 2, 2, 3, 3]) * self._random.choice([1, self._scale])
        return self._random.choice([(2 * rows,), (rows, 2), (rows, 1), (2, rows)])

    def _view(self, shape, arena, made, only_read=False):
        """Often the same as an earlier view of the call, or its neighbour."""
        chance = self._random.random
        twins = [view for view in made if view.shape == shape]
        if twins and chance() < 0.15:
            return self._random.choice(twins)
        strides, stride = [0] * len(shape), 1
        dims = list(reversed(range(len(shape))))
        if not self._contiguous and chance() < 0.3:
            dims.reverse()
        for dim in dims:
            stride *= 1 if self._contiguous else self._random.choice([1, 1, 2])
            strides[dim] = stride
            stride *= max(shape[dim], 1)
        if only_read and not self._contiguous and chance() < 0.05:
            strides[0] = 0
        last = self.length - stride
        offset = self._random.randint(0, last)
        if made and chance() < 0.3:
            offset = min(last, self._random.choice(made).offset + self._random.randint(0, 2))
        negated = not self._contiguous and self.dtypes[arena].is_floating_point and chance() < 0.1
        made.append(View(offset, shape, tuple(strides), negated))
        return made[-1]

    def _spoil(self, step):
        rank = self._random.choice(step.members)
        inputs, outputs = step.inputs[rank], step.outputs[rank]
        counts = [math.prod(view.shape) for view in outputs]
        if len(step.members) == 1:
            return
        if step.kind == "all_reduce_coalesced" and counts != counts[::-1]:
            step.flaw = "reversed"
            outputs.reverse()
        elif step.kind in COALESCED and step.kind != "all_gather_coalesced" and len(outputs) > 1:
            step.flaw = "shortened"
            del outputs[-1], inputs[-1:]
        elif step.kind in ("all_reduce", "all_gather_single", "scatter") and counts[0] > 1:
            step.flaw = "expanded"
            outputs[0] = View(0, outputs[0].shape, (0,) * len(outputs[0].shape))


def _shapes_of(step, place, shapes, copies):
    """Those of one rank's inputs and outputs, each in the order in which torch lists them."""
    size, shape = len(step.members), shapes[0]
    joined = [(size * each[0], *each[1:]) for each in shapes]
    at_root = [shape] * size if place == step.root else []
    sent, received = sum(step.splits[place]), sum(row[place] for row in step.splits)
    return {
        "all_reduce": ([], [shape]),
        "broadcast": ([], [shape]),
        "reduce": ([], [shape]),
        "all_reduce_several": ([], [shape] * copies),
        "broadcast_several": ([], [shape] * copies),
        "all_gather_several": ([shape] * copies, [shape] * (copies * size)),
        "all_reduce_coalesced": ([], shapes),
        "all_gather_coalesced": (shapes, shapes * size),
        "all_gather_single_coalesced": (shapes, joined),
        "reduce_scatter_single_coalesced": (joined, shapes),
        "all_gather": ([shape], [shape] * size),
        "all_gather_single": ([shape], joined[:1]),
        "gather": ([shape], at_root),
        "scatter": (at_root, [shape]),
        "reduce_scatter": ([shape] * size, [shape]),
        "reduce_scatter_single": (joined[:1], [shape]),
        "all_to_all": ([shape] * size, [shape] * size),
        "all_to_all_single": ([(sent, 2)], [(received, 2)]),
        "ring": ([shape], [shape]),
        "functional": ([shape], [shape]),
    }[step.kind]
