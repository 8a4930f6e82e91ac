"""Random collectives in guarded memory, and what that memory must hold after each outcome."""

import random

import numpy as np

LARGEST = 16 << 20
COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter"),
    *("reduce_scatter", "all_to_all", "barrier", "agree"),
)
GOOD, MISMATCH, FAILED = "good", "mismatch", "failed"

_GUARD = 32
_POISON = 0xDEADBEEF
_SHIFTS = 1 << 16
_MOST_CALLS = 12
_NOISE = np.random.default_rng(0).integers(1, 2**32, LARGEST // 4 + _SHIFTS, np.uint32)


def bytes_in_epoch(seed, epoch):
    """An epoch keeps to one size, or nearly every fault would land in a large call."""
    return 2 ** random.Random(f"{seed}/{epoch}").randint(3, LARGEST.bit_length() - 1)


class Arena:
    """Room for the calls of one step, and for a model of what it should hold."""

    def __init__(self):
        self._memory = np.empty((2, LARGEST // 2 + 4 * _GUARD * _MOST_CALLS), np.uint32)
        self.used = 0

    def take(self, count):
        self.used += count
        return self._memory[:, self.used - count : self.used]


class Call:
    """A member's input is noise times a weight of its own, so a wrapping sum takes one pass."""

    def __init__(self, rng, comm, arena, size):
        self.name = rng.choice(COLLECTIVES)
        self.in_place = rng.random() < 0.5
        self.outcome = self.answer = None
        self._comm, self._rank, self._ranks = comm, comm.rank, comm.size
        self._root = rng.randrange(comm.size)
        self._weights = [rng.getrandbits(32) | 1 for _ in range(comm.size)]
        self._flags = [rng.random() < 0.9 for _ in range(comm.size)]
        self.has_data = self.name not in ("barrier", "agree")
        self.mismatched = self.has_data and comm.size > 1 and rng.random() < 0.05
        odd_one = self.mismatched and rng.randrange(comm.size) == comm.rank
        self._dtype = np.int32 if odd_one else np.uint32
        count = size // 4 - rng.choice([0, rng.randrange(size // 8)])
        pieces = 1 if self.name in ("all_reduce", "reduce", "broadcast") else comm.size
        self._piece = max(count // pieces, 1) if self.has_data else 0
        self._noise = _NOISE[rng.randrange(_SHIFTS - 64) :]
        self._lay_out(arena, self._piece * pieces)

    def __str__(self):
        return f"{self.name} of {4 * self._piece} B a piece{', in place' * self.in_place}"

    def _lay_out(self, arena, whole):
        inputs = self._piece if self.name in ("all_gather", "gather") else whole
        outputs = self._piece if self.name in ("scatter", "reduce_scatter") else whole
        if self._rank != self._root:
            inputs *= self.name != "scatter" and (self.name != "broadcast" or self.in_place)
            outputs *= self.name not in ("reduce", "gather")
        self.in_place &= bool(inputs and outputs)
        if self.in_place:
            starts = [
                _GUARD + (count < whole) * self._rank * self._piece for count in (inputs, outputs)
            ]
        else:
            starts = [_GUARD, 2 * _GUARD + inputs]
        self._input = slice(starts[0], starts[0] + inputs)
        self._output = slice(starts[1], starts[1] + outputs)
        self._memory, self._model = arena.take(max(self._input.stop, self._output.stop) + _GUARD)
        self._model[: self._input.start] = self._model[self._input.stop :] = _POISON
        self._write(self._model[self._input], self._weights[self._rank])
        self._memory[:] = self._model

    def _write(self, target, weight, start=0):
        np.multiply(self._noise[start : start + target.size], np.uint32(weight % 2**32), out=target)

    def _view(self, span):
        return self._memory[span].view(self._dtype) if span.stop > span.start else None

    def start(self, async_op):
        """Returns a Work if there is something to wait for."""
        if self.name == "agree":
            self.answer = self._comm.agree(self._flags[self._rank])
            return None
        options = {"async_op": async_op}
        if self.name in ("reduce", "broadcast", "gather", "scatter"):
            options["root"] = self._root
        if self.has_data:
            options["out"] = self._view(self._output)
        result = getattr(self._comm, self.name)(
            *[self._view(self._input)] * self.has_data, **options
        )
        return result if async_op else None

    def _model_result(self):
        output = self._model[self._output]
        takes_own_piece = self.name in ("scatter", "reduce_scatter", "all_to_all")
        start = takes_own_piece * self._rank * self._piece
        if "reduce" in self.name:
            self._write(output, sum(self._weights), start)
        elif self.name in ("broadcast", "scatter"):
            self._write(output, self._weights[self._root], start)
        elif output.size:
            for piece, weight in zip(output.reshape(self._ranks, -1), self._weights, strict=True):
                self._write(piece, weight, start)

    def take_outcome(self):
        """Updates the model. True if a failed call had begun to write a pure output."""
        if self.outcome == GOOD:
            self._model_result()
        if self.outcome != FAILED:
            return False
        begun = False
        output, model = self._memory[self._output], self._model[self._output]
        parts = [slice(None)]
        if self.in_place:
            start = self._output.start
            parts = [
                slice(max(self._input.start - start, 0)),
                slice(self._input.stop - start, None),
            ]
        for part in parts:
            begun |= not np.array_equal(output[part], model[part])
            model[part] = output[part]
        return begun

    def defect(self):
        """What is wrong, in words that do not depend on the call; or None."""
        if self.outcome != FAILED and (self.outcome == MISMATCH) != self.mismatched:
            return "wrong outcome"
        if self.name == "agree" and self.outcome == GOOD and self.answer != all(self._flags):
            return "wrong value"
        if np.array_equal(self._memory, self._model):
            return None
        first = int(np.argmax(self._memory != self._model))
        if self.outcome == GOOD and self._output.start <= first < self._output.stop:
            return "wrong value"
        return "changed input" if self._input.start <= first < self._input.stop else "stray write"


def plan_step(rng, comm, arena, size):
    """The calls that all ranks make next, and whether they are all to be in flight at once."""
    arena.used = 0
    count = rng.randint(1, min(max(LARGEST // 2 // size, 1), 4 if size > 1 << 16 else _MOST_CALLS))
    return [Call(rng, comm, arena, size) for _ in range(count)], rng.random() < 0.5
