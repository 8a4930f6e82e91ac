"""Makes the stock calls raise that would silently take one rank's experts for the whole model's.

The hooks are installed by the first conversion in a process.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from closeranks.torch._moe.stack import Stack

_INSTEAD_OF_WRAPPING = (
    "Leave the model unwrapped, and call parallel.sum_gradients(comm) after backward"
)
_INSTEAD_OF_STEPPING = (
    "Call parallel.rebalance(comm, optimizer=optimizer), or make a new optimizer on every rank"
)

# For each stack, the keys of the experts that rebalance has brought.
_stacks: weakref.WeakKeyDictionary[Stack, set[str]] = weakref.WeakKeyDictionary()
_replaced = WeakIdKeyDictionary()
_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_stale: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def watch(stack: Stack, whole: Tensor) -> None:
    """`stack` has taken the place of the parameter `whole`."""
    _install()
    _stacks[stack] = set()
    if whole.requires_grad:
        _replaced[whole] = True


def note_arrivals(stack: Stack, experts: Iterable[int]) -> None:
    _stacks[stack].update(map(str, experts))


def invalidate_optimizers(moved: Iterable[Tensor], spared: Optimizer | None) -> None:
    """Some rank has got a copy of parameters like these, without an optimizer's state."""
    parameters = list(moved)
    for optimizer in _stepped:
        if optimizer is not spared and any(optimizer.state.get(each) for each in parameters):
            _stale.add(optimizer)


def stacks_of(module: nn.Module) -> dict[str, Stack]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Stack)}


def any_is_expert(parameters: Iterable[Tensor]) -> bool:
    return not {each for stack in _stacks for each in stack.matrices}.isdisjoint(parameters)


def refuse_stock_save(model: nn.Module) -> None:
    for owner in model.modules():
        if hasattr(type(owner), "_from_config") and stacks_of(owner):
            vars(owner)["save_pretrained"] = functools.partial(_save_only_adapters, owner)


def _save_only_adapters(model: Any, /, *arguments: Any, **options: Any) -> None:
    if not getattr(model, "_hf_peft_config_loaded", False):
        _refuse_saving("model.save_pretrained")
    type(model).save_pretrained(model, *arguments, **options)


def refuse_earlier_ddp() -> None:
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is not None and any(each in _replaced for each in ddp._module_parameters):
        raise RuntimeError(
            "this DistributedDataParallel was made before ExpertParallel replaced the model's "
            f"experts. {_INSTEAD_OF_WRAPPING}"
        )


@functools.cache
def _install() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_init

    register_module_module_registration_hook(_check_wrapper)
    register_optimizer_step_pre_hook(_check_step)
    if accelerate := sys.modules.get("accelerate"):
        accelerate.Accelerator.save_model = _checking_model(accelerate.Accelerator.save_model)
    # clip_grad_norm_ looks this name up at each call, however it was imported itself.
    checked = _checking_gradients(clip_grad._get_total_norm)
    vars(clip_grad)["_get_total_norm"] = vars(nn.utils)["get_total_norm"] = checked
    # fully_shard calls this before it changes any module.
    vars(_fsdp_init)["_get_managed_modules"] = _checking_modules(_fsdp_init._get_managed_modules)


def _checking_model(save_model: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save_model)
    def checked(accelerator: Any, model: nn.Module, *arguments: Any, **options: Any) -> None:
        if stacks_of(model):
            _refuse_saving("Accelerator.save_model")
        save_model(accelerator, model, *arguments, **options)

    return checked


def _refuse_saving(call: str) -> NoReturn:
    raise RuntimeError(
        f"{call} would leave out the experts, which ExpertParallel has spread over the ranks. "
        "Call parallel.save_pretrained(folder, comm) on every rank"
    )


def _refuse_wrapping(wrapper: str) -> NoReturn:
    raise RuntimeError(
        f"{wrapper} would mix up the different experts that ExpertParallel keeps on each rank. "
        + _INSTEAD_OF_WRAPPING
    )


def _checking_modules(get_managed_modules: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_managed_modules)
    def checked(root_modules: Iterable[nn.Module], *arguments: Any, **options: Any) -> Any:
        if any(map(stacks_of, root_modules)):
            _refuse_wrapping("FSDP2")
        return get_managed_modules(root_modules, *arguments, **options)

    return checked


def _check_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "_fsdp_wrapped_module" and child is not None and stacks_of(child):
        _refuse_wrapping("FSDP")
    if child is None or not isinstance(parent, DistributedDataParallel):
        return
    if stacks := stacks_of(child):
        # Along a mesh's expert data-parallel axis, the ranks hold the same experts.
        held = {f"{path}.{expert}" for path, stack in stacks.items() for expert in stack}
        held -= parent.parameters_to_ignore
        of_all: list[object] = [None] * parent.process_group.size()
        dist.all_gather_object(of_all, held, parent.process_group)
        if any(each != held for each in of_all):
            _refuse_wrapping("DistributedDataParallel")
    elif any_is_expert(child.parameters()):
        _refuse_wrapping("replicate")  # It hands DDP a bare list of parameters.


def _checking_gradients(get_total_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(get_total_norm)
    def checked(tensors: Tensor | Iterable[Tensor], *arguments: Any, **options: Any) -> Tensor:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        given = set(map(id, tensors))
        if any(id(matrix.grad) in given for stack in _stacks for matrix in stack.matrices):
            raise RuntimeError(
                "torch's norm of the gradients would count only this rank's experts, so each rank "
                "would clip by another factor. Call parallel.clip_grad_norm_(comm, max_norm)"
            )
        return get_total_norm(tensors, *arguments, **options)

    return checked


def _check_step(optimizer: Optimizer, *_arguments: Any) -> None:
    held = {each for group in optimizer.param_groups for each in group["params"]}
    if any(each in _replaced for each in held):
        raise RuntimeError(
            "this optimizer was made before ExpertParallel replaced the model's experts, and would "
            "not train them. Make the optimizer after the conversion"
        )
    if optimizer in _stale:
        raise RuntimeError(
            "rebalance has copied parameters to other ranks without this optimizer's state, so "
            f"the ranks would drift apart. {_INSTEAD_OF_STEPPING}"
        )
    zero: Any = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    for stack, arrivals in _stacks.items():
        if held.isdisjoint(stack.matrices):
            continue
        if isinstance(optimizer, zero):
            raise RuntimeError(
                "ZeroRedundancyOptimizer would overwrite the different experts that ExpertParallel "
                "keeps on each rank. Give the experts a plain optimizer"
            )
        if any(stack[key].requires_grad and stack[key] not in held for key in arrivals & {*stack}):
            raise RuntimeError(
                f"this optimizer lacks experts that rebalance has brought. {_INSTEAD_OF_STEPPING}"
            )
    _stepped.add(optimizer)
