"""Our collectives, with their dims and splits, in terms of a backend's flat ones.

Each has a local step before and after the backend's call. Only the local steps differ in shape from
rank to rank, as XLA requires.
"""

import math
from typing import Any, NamedTuple

from closeranks._devices import wire
from closeranks._devices.backend import DeviceBackend
from closeranks._native import DeviceCall


class _Layout(NamedTuple):
    """What the local steps depend on, as DeviceCall has it."""

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    dim: int
    sent: tuple[int, ...]
    received: tuple[int, ...]
    dtype: str
    op: str
    size: int
    # The elements that each piece takes up on its way; 0 if the pieces are not padded.
    room: int = 0

    @property
    def others(self) -> tuple[int, ...]:
        return self.input_shape[: self.dim] + self.input_shape[self.dim + 1 :]

    def counts(self, extents: tuple[int, ...]) -> list[int]:
        row = math.prod(self.others)
        return [extent * row for extent in extents]


def run(backend: DeviceBackend, call: DeviceCall, x: Any) -> Any:
    """The result of a call that has been checked. It shares no memory with `x`."""
    layout = _Layout(
        tuple(call.input_shape),
        tuple(call.output_shape),
        call.dim,
        tuple(call.sent),
        tuple(call.received),
        call.dtype,
        call.op,
        backend.size,
    )
    if call.name in ("all_reduce", "reduce_scatter"):
        algorithm, anything = _reduce, math.prod(call.input_shape)
    else:
        algorithm = _exchange if call.name == "all_to_all" else _share
        anything = call.largest_piece
    if not anything:
        return x.reshape(layout.output_shape)  # Both are empty, on every rank.
    return algorithm(backend, call, layout, x)


def _reduce(backend: DeviceBackend, call: DeviceCall, layout: _Layout, x: Any) -> Any:
    op = "sum" if call.op in ("avg", "premul_sum") else call.op
    if layout.sent:
        layout = layout._replace(room=max(layout.counts(layout.sent)))
    terms = backend.compiled(_terms)(backend, layout, x, call.factor)
    total = backend.reduce_scatter(terms, op) if layout.sent else backend.all_reduce(terms, op)
    return backend.compiled(_reduced)(backend, layout, total)


def _terms(backend: DeviceBackend, layout: _Layout, x: Any, factor: float) -> Any:
    if layout.op in ("avg", "premul_sum") and layout.dtype == "float16":
        x = backend.cast(x, "float32")  # What is on the way may exceed float16's small range.
    if layout.op == "premul_sum":
        x = x * factor
    return _cut(backend, layout, x) if layout.sent else x.reshape(-1)


def _reduced(backend: DeviceBackend, layout: _Layout, total: Any) -> Any:
    total = backend.cast(total / layout.size if layout.op == "avg" else total, layout.dtype)
    if not layout.sent:
        return total.reshape(layout.output_shape)
    return _restore_dim(backend, layout, total[: math.prod(layout.output_shape)])


def _exchange(backend: DeviceBackend, call: DeviceCall, layout: _Layout, x: Any) -> Any:
    sent, received = layout.counts(layout.sent), layout.counts(layout.received)
    if not backend.takes_splits:
        layout, sent, received = layout._replace(room=call.largest_piece), [], []
    arrived = backend.all_to_all(backend.compiled(_cut)(backend, layout, x), sent, received)
    return backend.compiled(_join_exchanged)(backend, layout, arrived)


def _cut(backend: DeviceBackend, layout: _Layout, x: Any) -> Any:
    """The pieces one after another, each with `dim` as its outermost."""
    flat = backend.library.moveaxis(x.reshape(layout.input_shape), layout.dim, 0).reshape(-1)
    counts = layout.counts(layout.sent)
    if not layout.room or set(counts) == {layout.room}:
        return flat
    starts = [sum(counts[:rank]) for rank in range(layout.size)]
    pieces = [flat[start : start + count] for start, count in zip(starts, counts, strict=True)]
    return backend.library.concatenate([backend.padded(piece, layout.room) for piece in pieces])


def _join_exchanged(backend: DeviceBackend, layout: _Layout, arrived: Any) -> Any:
    counts = layout.counts(layout.received)
    if layout.room and set(counts) != {layout.room}:
        rows = arrived.reshape(layout.size, layout.room)
        arrived = backend.library.concatenate([rows[rank, :n] for rank, n in enumerate(counts)])
    return _restore_dim(backend, layout, arrived)


def _restore_dim(backend: DeviceBackend, layout: _Layout, flat: Any) -> Any:
    moved = flat.reshape(layout.output_shape[layout.dim], *layout.others)
    return backend.library.moveaxis(moved, 0, layout.dim)


def _share(backend: DeviceBackend, call: DeviceCall, layout: _Layout, x: Any) -> Any:
    """all_gather and broadcast. A piece keeps its own order, which 8-bit blocks follow."""
    codec = None if call.wire == "none" else wire.codec(backend, call.wire)
    room = call.largest_piece
    layout = layout._replace(room=room if codec is None else room + -room % wire.BLOCK)
    piece = backend.compiled(_own_piece)(backend, layout, x, codec)
    pieces = backend.all_gather(piece) if layout.received else backend.broadcast(piece, call.root)
    return backend.compiled(_join_shared)(backend, layout, pieces, codec)


def _own_piece(backend: DeviceBackend, layout: _Layout, x: Any, codec: wire.Codec | None) -> Any:
    flat = backend.padded(x.reshape(-1), layout.room)
    return flat if codec is None else wire.encode(backend, codec, flat)


def _join_shared(
    backend: DeviceBackend, layout: _Layout, pieces: Any, codec: wire.Codec | None
) -> Any:
    if codec is not None:
        pieces = backend.cast(wire.decode(backend, codec, pieces), layout.dtype)
    if not layout.received:
        return pieces[: math.prod(layout.output_shape)].reshape(layout.output_shape)
    rows, counts = pieces.reshape(layout.size, layout.room), layout.counts(layout.received)
    if len(set(counts)) == 1:
        stacked = rows[:, : counts[0]].reshape(layout.size, *layout.input_shape)
        return backend.library.moveaxis(stacked, 0, layout.dim).reshape(layout.output_shape)
    before, after = layout.others[: layout.dim], layout.others[layout.dim :]
    shaped = [
        rows[rank, : counts[rank]].reshape(*before, extent, *after)
        for rank, extent in enumerate(layout.received)
    ]
    return backend.library.concatenate(shaped, layout.dim)
