"""What DistributedDataParallel needs in order to outlive a failure."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import _register_comm_hook
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def _notice(parent: torch.nn.Module, _name: str, _child: torch.nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel):
        _models.add(parent)


# A group is not told who uses it, but every DDP adopts the module that it wraps.
register_module_module_registration_hook(_notice)


def _models_on(group: object) -> list[Any]:
    return [
        model
        for model in _models
        if hasattr(model, "reducer") and getattr(model, "process_group", None) is group
    ]


def restart(group: object) -> None:
    """Make the group's models forget the step that they were in, and the number of ranks."""
    for model in _models_on(group):
        model._update_process_group(group)
        model.require_forward_param_sync = True
        if model.static_graph:
            _replace_reducer(model)


def _replace_reducer(model: Any) -> None:
    """A static graph is learnt in the first step, and its reducer cannot take that step twice."""
    model.reducer._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, True)
    model.static_graph = False
    model._set_static_graph()
    for hook, state in model._comm_hooks:
        _register_comm_hook(model.reducer, state, hook)


def wait_before_ddp_does(group: object, wait: Callable[[], Any]) -> None:
    """Let an error leave backward() as itself: a future would flatten it to a RuntimeError."""
    if torch._C._current_graph_task_id() == -1:
        return
    models = _models_on(group)
    if not models or any(getattr(m, "_require_manual_backward_finalization", 0) for m in models):
        return
    if torch._C._current_autograd_node() is None:
        wait()  # These are the last moments of backward, in which a static graph first reduces.
    else:
        torch.autograd.Variable._execution_engine.queue_callback(wait)
