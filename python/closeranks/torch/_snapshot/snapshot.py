"""The two calls of a snapshot, and which generation counts."""

import operator
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from closeranks import Communicator, _native
from closeranks.torch._communicator import communicator
from closeranks.torch._messages import all_gather, run_together
from closeranks.torch._snapshot import loading, saving
from closeranks.torch._snapshot.copies import choose_routes, send_copies
from closeranks.torch._snapshot.generation import Generation

# Until a newcomer has saved or loaded, it cannot tell a new job from one that has lost everything.
_has_taken_part = False


class SnapshotLost(RuntimeError):
    """No live rank holds a shard that was asked for. `members` are the ranks that had saved them.

    It is no closeranks.Error, because recovering and trying again cannot help.
    """

    __module__ = "closeranks.torch"

    def __init__(self, message: str = "", members: list[int] | None = None) -> None:
        super().__init__(message)
        self.members = members or []


class Snapshot:
    """A checkpoint in memory. Each rank keeps its own shards, and so do `copies` other ranks."""

    __module__ = "closeranks.torch"

    def __init__(self, copies: int = 1) -> None:
        self._copies = operator.index(copies)
        if self._copies < 0:
            raise ValueError(f"copies is {copies}, but must be 0 or more")
        self._plan: saving.Plan | None = None
        self._current: Generation | None = None
        # The next save writes over it. Without all or nothing, a survivor may have no later one.
        self._previous: Generation | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def save(self, state: Mapping[str, Any], comm: Communicator | None = None) -> None:
        """A collective, by default on torch's default group. It replaces the earlier save.

        `state` is what torch.distributed.checkpoint.save takes. If the call raises, load() still
        gives the earlier save.
        """
        global _has_taken_part
        comm = self._begin(saving.CALL, comm)
        source = run_together(comm, saving.CALL, lambda: saving.Source(state, comm))
        changed = self._plan is None or self._plan.description != source.description
        latest = self._current.number if self._current else 0
        changed, latest = comm.all_reduce(np.array([changed, latest]), "max").tolist()
        if changed or self._plan is None:
            self._plan = saving.Plan(source, comm, self._copies)
        plan = self._plan

        new = Generation(latest + 1, plan.layout, {})
        if self._previous and self._previous.layout is plan.layout:
            new.parts = self._previous.parts
        self._previous = None
        run_together(comm, saving.CALL, lambda: plan.write(source, new))
        send_copies(comm, saving.CALL, plan.routes, new)
        self._previous, self._current = self._current, new
        _has_taken_part = True

    @torch.inference_mode(False)
    @torch.no_grad()
    def load(self, state: MutableMapping[str, Any], comm: Communicator | None = None) -> bool:
        """A collective. Fills `state` in place, however it is sharded now, and restores the copies.

        Returns False if nothing was ever saved. If a shard has no live holder, all ranks raise
        SnapshotLost and change nothing.
        """
        global _has_taken_part
        comm = self._begin(loading.CALL, comm)
        found = self._agree_on_generation(comm)
        _has_taken_part = True
        if found is None:
            return False
        generation, holders, hosts = found
        routes = choose_routes(holders, generation.layout.sizes, hosts, self._copies)
        # Before all else, since another death could take a part's last holder.
        send_copies(comm, loading.CALL, routes, generation)
        for part, _, receiver in routes:
            holders[part].append(receiver)
        reader = run_together(
            comm, loading.CALL, lambda: loading.Reader(state, generation, holders)
        )
        reader.require_room(comm)
        _require_all(all_gather(comm, reader.lost()))
        reader.read(comm)
        return True

    def _begin(self, call: str, comm: Communicator | None) -> Communicator:
        comm = communicator() if comm is None else comm
        if not isinstance(comm, Communicator):
            raise TypeError(f"{call}: comm must be a closeranks.Communicator, not {comm!r}")
        _native.with_context(comm, f"{call} with copies={self._copies}").barrier()
        return comm

    def _agree_on_generation(
        self, comm: Communicator
    ) -> tuple[Generation, list[list[int]], list[int]] | None:
        """Returns the last generation that all have, each part's holders, and each rank's host."""
        kept = {each.number: each for each in (self._previous, self._current) if each}
        informed = _has_taken_part or not _native.join_requested()
        report = comm.node, informed, {number: list(each.parts) for number, each in kept.items()}
        hosts, informed_ranks, held = zip(*all_gather(comm, report), strict=True)
        if not (latest := [max(each) for each in held if each]):
            if comm.epoch > 0 and not any(informed_ranks):
                raise SnapshotLost("only newcomers are left, so whatever was saved is lost")
            return None
        # With all or nothing, only a rank that was evicted and has come back can be behind.
        number = max(latest) if comm.elastic else min(latest)
        generation = kept.get(number)
        if not all(number in each for each in held):
            root = next(rank for rank, each in enumerate(held) if number in each)
            layout = all_gather(comm, kept[number].layout if comm.rank == root else None)[root]
            generation = generation or Generation(number, layout, {})
        assert generation is not None
        self._previous, self._current = None, generation
        holders: list[list[int]] = [[] for _ in generation.layout.sizes]
        for rank, each in enumerate(held):
            for part in each.get(number, ()):
                holders[part].append(rank)
        return generation, holders, list(hosts)


def _require_all(lost_by_rank: list[dict[int, list[str]]]) -> None:
    members = sorted({member for each in lost_by_rank for member in each})
    names = list(dict.fromkeys(x for each in lost_by_rank for some in each.values() for x in some))
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise SnapshotLost(
            f"no live rank holds what members {members} saved of "
            f"{', '.join(map(repr, names[:3]))}{more}. The state is unchanged; load it from disk",
            members,
        )
