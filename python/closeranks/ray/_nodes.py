"""How many nodes a job on Ray has."""

import ray
from ray.util import get_current_placement_group, placement_group_table

# The resources under which Ray registers accelerators.
_ACCELERATORS = (
    "GPU",
    "TPU",
    "NPU",
    "HPU",
    "MLU",
    "neuron_cores",
    "FURIOSA",
    "MBLT",
    "RBLN",
    "TTNPU",
)


def count_nodes(resource: str | None = None) -> int:
    """Count the nodes of the placement group that the caller runs in.

    Outside one, count the cluster's live nodes that have an accelerator, which may be none.
    With `resource`, such as "TPU", count only the nodes that have that resource.
    """
    wanted = _ACCELERATORS if resource is None else [resource]
    names = {name.strip().lower() for name in wanted}
    holders = {
        node["NodeID"]
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"] and any(n > 0 and x.lower() in names for x, n in node["Resources"].items())
    }
    if (group := get_current_placement_group()) is not None:
        node_of_bundle = placement_group_table(group)["bundles_to_node_id"]
        # A bundle that is waiting for a node has an empty id.
        placed = {node for node in node_of_bundle.values() if node}
        return len(placed if resource is None else placed & holders)
    return len(holders)
