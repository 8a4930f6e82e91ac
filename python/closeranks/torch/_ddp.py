"""What DistributedDataParallel needs in order to outlive a failure."""

import abc
import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_comm_hook
from torch._compile import _disable_dynamo
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

# With each model, how many of the hooks that it lists are not registered with its reducer.
_models: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
_set_state = DistributedDataParallel.__setstate__


def _track(parent: torch.nn.Module, _name: str, _child: torch.nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel):
        _models.setdefault(parent, 0)


@functools.wraps(_set_state)
def _track_copy(model: Any, state: Any) -> None:
    _set_state(model, state)  # type: ignore[no-untyped-call]
    _models[model] = len(model._comm_hooks)


# A group does not know its models. A new DDP registers the module that it wraps, or is a copy.
register_module_module_registration_hook(_track)
DistributedDataParallel.__setstate__ = _track_copy  # type: ignore[method-assign]


def models_on(group: object) -> list[Any]:
    return [
        model
        for model in _models
        if hasattr(model, "reducer") and getattr(model, "process_group", None) is group
    ]


class HookState(abc.ABC):
    """The state of a communication hook that has threads or communicators of its own."""

    @abc.abstractmethod
    def release(self) -> None:
        """The group has ended, or has other members now."""


def release_hooks(group: object) -> None:
    for model in models_on(group):
        for _, state in model._comm_hooks:
            if isinstance(state, HookState):
                state.release()


def restart(group: object) -> None:
    """Make the group's models forget the step that they were in, and the number of ranks."""
    release_hooks(group)
    for model in models_on(group):
        model._update_process_group(group)
        model.require_forward_param_sync = True
        if model.static_graph:
            _replace_reducer(model)


def compare_replicas_before_next_step(group: object) -> None:
    """Without all or nothing, some survivors may have finished the step in which others failed."""
    for model in models_on(group):
        if _compare_replicas not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_compare_replicas)


@_disable_dynamo
def _compare_replicas(model: Any, _inputs: object) -> None:
    if not (torch.is_grad_enabled() and model.require_backward_grad_sync):
        return  # The other ranks need not take part in such a pass.
    checksum = 0
    for parameter in model._module_parameters:
        flat = parameter.detach().contiguous().flatten()
        checksum = zlib.crc32(flat.view(torch.uint8).numpy(), checksum)
    extremes = torch.tensor([checksum, -checksum], device="cpu")
    dist.all_reduce(extremes, dist.ReduceOp.MAX, model.process_group)
    if extremes.sum():
        raise RuntimeError(
            "the survivors' weights differ, because the group is not elastic and they failed in "
            "different steps; make a new DDP, and broadcast the optimiser's state"
        )
    hooks = model._forward_pre_hooks
    del hooks[next(key for key, hook in hooks.items() if hook is _compare_replicas)]


def _replace_reducer(model: Any) -> None:
    """A static graph is learnt in the first step, and its reducer cannot take that step twice."""
    model.reducer._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, True)
    model.static_graph = False
    model._set_static_graph()
    for hook, state in model._comm_hooks[_models[model] :]:
        _register_comm_hook(model.reducer, state, hook)


def wait_before_ddp_does(group: object, wait: Callable[[], Any]) -> None:
    """Let an error leave backward() as itself: a future would flatten it to a RuntimeError."""
    if torch._C._current_graph_task_id() == -1:
        return
    models = models_on(group)
    if not models or any(getattr(m, "_require_manual_backward_finalization", 0) for m in models):
        return
    if torch._C._current_autograd_node() is None:
        wait()  # A static graph first reduces after the last node of backward.
    else:
        torch.autograd.Variable._execution_engine.queue_callback(wait)
