"""The private names of torch's modules and classes that the adapter uses.

A torch that lacks one is refused at import, and not in the middle of a job or a recovery.
"""

import functools

from closeranks.torch._version import HAS_PYTHON_BACKENDS, torch  # type: ignore[attr-defined]

_IN_ALL_VERSIONS = """
    _C._autograd._profiler_enabled _C._collect_all _C._current_autograd_node
    _C._current_graph_task_id _C._distributed_c10d._register_comm_hook
    _C._distributed_c10d.Reducer._set_forward_pass_work_handle
    _C._distributed_c10d.PrefixStore._underlying_non_prefix_store
    autograd.Variable._execution_engine nn.utils.clip_grad._get_total_norm
    distributed.Backend._plugins distributed.distributed_c10d._get_default_group
    distributed.distributed_c10d._get_default_store distributed.distributed_c10d._world
    distributed.distributed_c10d._new_process_group_helper
"""
_SINCE_2_14 = """
    _C._len_torch_dispatch_stack _C._distributed_c10d._allow_inflight_collective_as_graph_input
    _C._distributed_c10d._register_process_group _C._distributed_c10d._unregister_process_group
    _C._distributed_c10d.Reducer._remove_autograd_hooks
    distributed.Backend._ensure_backend_registered
    distributed.distributed_c10d._finalize_shrunk_group
    distributed.distributed_c10d._update_default_pg
    distributed.DeviceMesh._get_root_mesh distributed.DeviceMesh._stable_hash
    nn.parallel.DistributedDataParallel._active_ddp_module
    nn.parallel.DistributedDataParallel._build_debug_param_to_name_mapping
    nn.parallel.DistributedDataParallel._build_params_for_reducer
    nn.parallel.DistributedDataParallel._ddp_init_helper
    nn.parallel.DistributedDataParallel._set_static_graph
    nn.parallel.DistributedDataParallel._update_process_group
    utils.data.dataloader._BaseDataLoaderIter
"""


def _is_missing(path: str) -> bool:
    try:
        functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return True
    return False


_used = (_IN_ALL_VERSIONS + _SINCE_2_14 * HAS_PYTHON_BACKENDS).split()
if missing := [f"torch.{path}" for path in _used if _is_missing(path)]:
    raise ImportError(
        f"closeranks does not support torch {torch.__version__}, which lacks {', '.join(missing)}"
    )
