"""Plans a save, and copies this rank's share of the state into its part."""

from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.tensor import DTensor

from closeranks import Communicator
from closeranks.torch import _vendor
from closeranks.torch._messages import all_gather, run_together
from closeranks.torch._snapshot.copies import choose_routes
from closeranks.torch._snapshot.generation import Generation, Layout, Part, allocate
from closeranks.torch._snapshot.state import FlatState, describe, encode_value

CALL = "Snapshot.save"


def _planner_for(entries: dict[str, Any]) -> DefaultSavePlanner:
    planner = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(entries)
    return planner


class Source:
    """The state of one save. Its `description` says whether an earlier Plan still serves."""

    def __init__(self, state: object, comm: Communicator) -> None:
        self.entries = FlatState(state).entries
        shapes = {name: describe(value) for name, value in self.entries.items()}
        self.aliases = _aliases(self.entries)
        self.description = comm.epoch, comm.members, shapes, self.aliases


def _aliases(entries: dict[str, Any]) -> dict[str, str]:
    """For each tensor that is an earlier one again, as tied weights are, the earlier one's name."""
    firsts: dict[object, str] = {}
    aliases = {}
    for name, value in entries.items():
        local = value._local_tensor if type(value) is DTensor else value
        if type(local) not in (torch.Tensor, torch.nn.Parameter) or hasattr(local, "global_shape"):
            continue
        storage = local.untyped_storage()._cdata, local.storage_offset(), local.stride()
        view = describe(value), local.is_conj(), local.is_neg()
        if (first := firsts.setdefault((storage, view), name)) != name:
            aliases[name] = first
    return aliases


class Plan:
    def __init__(self, source: Source, comm: Communicator, copies: int) -> None:
        """A collective."""
        self.description = source.description
        own = run_together(comm, CALL, lambda: _planner_for(source.entries).create_local_plan())
        reports = all_gather(comm, (comm.node, own, source.aliases))
        hosts, plans, aliases = zip(*reports, strict=True)
        self.layout = Layout(plans, comm.members, aliases)
        owners = [[rank] for rank in range(comm.size)]
        self.routes = choose_routes(owners, self.layout.sizes, hosts, copies)
        self._rank = comm.rank
        # Aliases share one Place, which is written under the name that it was made for.
        places = reversed(self.layout.places.items())
        distinct = {id(at): (index, at) for index, at in places if at.part == comm.rank}.values()
        self._own = [(index, at.shape is not None) for index, at in distinct]

    def write(self, source: Source, generation: Generation) -> None:
        part = generation.parts.get(self._rank) or Part(allocate(self.layout.sizes[self._rank]))
        generation.parts[self._rank] = part
        planner = None
        for index, is_shard in self._own:
            value = source.entries[index.fqn]
            if not is_shard:
                part.values[index.fqn] = encode_value(index.fqn, value)
                continue
            if type(value) is DTensor and type(value._local_tensor) is torch.Tensor:
                value = value._local_tensor
            elif type(value) is not torch.Tensor or hasattr(value, "global_shape"):
                planner = planner or _planner_for(source.entries)
                value = planner.lookup_object(index)
            part.shard(index, self.layout).copy_(value)
        # The copies have waited for the devices, where an aborted call leaves wrong values.
        _vendor.verify_all(CALL)
