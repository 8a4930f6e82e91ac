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


def count_nodes() -> int:
    """Count the nodes of the placement group that the caller runs in.

    Outside one, count the cluster's live nodes that have an accelerator, which may be none.
    """
    if (group := get_current_placement_group()) is not None:
        node_of_bundle = placement_group_table(group)["bundles_to_node_id"]
        # A bundle that is waiting for a node has an empty id.
        return len({node for node in node_of_bundle.values() if node})
    return sum(
        node["Alive"] and any(node["Resources"].get(name, 0) > 0 for name in _ACCELERATORS)
        for node in ray.nodes()  # type: ignore[no-untyped-call]
    )
