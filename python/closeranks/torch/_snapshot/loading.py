"""Fills a state, however it is sharded, from the parts that the ranks hold."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from closeranks import Communicator
from closeranks.torch._messages import all_gather, exchange, run_together
from closeranks.torch._snapshot.generation import Generation, allocate, padded_size, view
from closeranks.torch._snapshot.state import FlatState

CALL = "Snapshot.load"
# All ranks may ask the same holder, which then packs this much, or one shard for each of them.
_BYTES_PER_ROUND = 256 << 20

_Request = tuple[MetadataIndex, torch.Size, torch.Size]


class Reader:
    """Making one checks the state against the snapshot, and changes nothing."""

    def __init__(self, state: object, generation: Generation, holders: Sequence[list[int]]) -> None:
        self._generation, self._holders = generation, holders
        self._places = generation.layout.places
        saved = generation.layout.metadata
        self._state = FlatState(state, saved)
        for name, value in self._state.entries.items():
            if (entry := saved.state_dict_metadata.get(name)) is None:
                raise ValueError(f"the snapshot has no {name!r}")
            if isinstance(entry, BytesStorageMetadata) and isinstance(value, Tensor):
                raise ValueError(f"{name!r} is a tensor, but was saved as a plain value")
            if not isinstance(entry, BytesStorageMetadata) and not isinstance(value, Tensor):
                raise ValueError(f"{name!r} was saved as a tensor, so the state needs one to fill")
        self._planner = DefaultLoadPlanner(flatten_state_dict=False)
        self._planner.set_up_planner(dict(self._state.entries), saved)
        items = self._planner.create_local_plan().items
        self._values = [item for item in items if item.type == LoadItemType.BYTE_IO]
        self._shards = [item for item in items if item.type == LoadItemType.TENSOR]

    def require_room(self, comm: Communicator) -> None:
        """A collective. torch's own load drops in silence what the state has no place for.

        An entry may be another rank's, such as an expert, or have been a lost rank's own.
        """
        lacking = self._state.without_room()
        reports = all_gather(comm, lacking)
        everywhere = self._generation.layout.common
        if names := sorted(set.intersection(*reports) & everywhere):
            raise ValueError(
                f"the state has no place for {names[0]!r}, and would be left incomplete. If that "
                "is a new optimizer's, pass the optimizer itself in place of its state_dict()"
            )

    def lost(self) -> dict[int, list[str]]:
        """What this rank needs and no rank holds, by the member that saved it."""
        names: dict[int, list[str]] = {}
        for item in self._shards + self._values:
            if not self._holders[part := self._places[item.storage_index].part]:
                owner = self._generation.layout.owners[part]
                names.setdefault(owner, []).append(item.storage_index.fqn)
        return names

    def read(self, comm: Communicator) -> None:
        """A collective."""
        values = self._fetch_values(comm)
        own = [item for item in self._shards if self._holder(item, comm) == comm.rank]
        rounds = list(self._rounds(comm))
        for number in range(int(comm.all_reduce(np.array(len(rounds)), "max"))):
            self._fetch_shards(comm, rounds[number] if number < len(rounds) else [])

        def finish() -> None:
            for item in own:
                self._planner.resolve_tensor(item).copy_(self._piece(_request(item)))
            # The planner has replaced tensors that were on the meta device.
            entries = self._state.entries.items()
            made = {
                name: self._planner.state_dict[name] for name, each in entries if _is_meta(each)
            }
            self._state.finish_loading(made | {name: pickle.loads(x) for name, x in values.items()})

        run_together(comm, CALL, finish)

    def _holder(self, item: ReadItem, comm: Communicator) -> int:
        holders = self._holders[self._places[item.storage_index].part]
        return comm.rank if comm.rank in holders else holders[comm.rank % len(holders)]

    def _by_holder(self, items: Sequence[ReadItem], comm: Communicator) -> list[list[ReadItem]]:
        sorted_items: list[list[ReadItem]] = [[] for _ in range(comm.size)]
        for item in items:
            sorted_items[self._holder(item, comm)].append(item)
        return sorted_items

    def _fetch_values(self, comm: Communicator) -> dict[str, bytes]:
        parts = self._generation.parts
        asked = [[each.storage_index for each in x] for x in self._by_holder(self._values, comm)]
        answers = [
            {each.fqn: parts[self._places[each].part].values[each.fqn] for each in indices}
            for indices in exchange(comm, asked)
        ]
        return {name: value for each in exchange(comm, answers) for name, value in each.items()}

    def _rounds(self, comm: Communicator) -> Iterator[list[ReadItem]]:
        items: list[ReadItem] = []
        size = 0
        for item in self._shards:
            if self._holder(item, comm) != comm.rank:
                items.append(item)
                size += self._size(_request(item))
            if size * comm.size >= _BYTES_PER_ROUND:
                yield items
                items, size = [], 0
        yield items

    def _fetch_shards(self, comm: Communicator, items: Sequence[ReadItem]) -> None:
        wanted = self._by_holder(items, comm)
        asked = [[_request(item) for item in each] for each in wanted]
        to_serve = exchange(comm, asked)
        sends, receives = ([sum(map(self._size, x)) for x in each] for each in (to_serve, asked))

        def pack() -> tuple[Tensor, Tensor]:
            packed = allocate(sum(sends))
            for request, room in self._views(packed, to_serve):
                room.copy_(self._piece(request))
            return packed, allocate(sum(receives))

        packed, arrived = run_together(comm, CALL, pack)
        comm.all_to_all(packed, send_splits=sends, recv_splits=receives, out=arrived)
        in_order = (item for each in wanted for item in each)
        for item, (_, piece) in zip(in_order, self._views(arrived, asked), strict=True):
            self._planner.resolve_tensor(item).copy_(piece)

    def _size(self, request: _Request) -> int:
        return padded_size(request[2], self._places[request[0]].dtype)

    def _views(
        self, memory: Tensor, by_rank: Sequence[Sequence[_Request]]
    ) -> Iterator[tuple[_Request, Tensor]]:
        start = 0
        for requests in by_rank:
            for request in requests:
                yield request, view(memory, start, request[2], self._places[request[0]].dtype)
                start += self._size(request)

    def _piece(self, request: _Request) -> Tensor:
        index, offsets, lengths = request
        part = self._generation.parts[self._places[index].part]
        box = tuple(slice(at, at + length) for at, length in zip(offsets, lengths, strict=True))
        return part.shard(index, self._generation.layout)[box]


def _request(item: ReadItem) -> _Request:
    return item.storage_index, item.storage_offsets, item.lengths


def _is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta
