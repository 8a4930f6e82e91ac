"""A program's nested state as the flat dict that torch's checkpoint planners take."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from closeranks.torch._snapshot.optimizers import NamedOptimizer


class FlatState:
    """With `saved`, the state is about to be loaded, and optimizers get room for what was saved."""

    def __init__(self, state: Any, saved: Metadata | None = None) -> None:
        if not isinstance(state, Mapping):
            kind = type(state).__name__
            raise TypeError(f"the state must be a dict, such as {{'model': model}}, not a {kind}")
        self.entries: dict[str, Any] = {}
        self._saved = saved
        self._places: dict[str, tuple[Any, Any]] = {}
        self._stateful: list[tuple[Any, Any]] = []
        self._modules: dict[str, nn.Module] = {}
        self._optimizers: list[tuple[str, Optimizer]] = []
        self._containers: set[str] = set()
        # A state_dict() may be a collective, so all ranks must go in one order.
        for key in sorted(state, key=str):
            self._add(str(key), state, key)
        # Last, since FSDP2's state_dict() puts the sharded parameters back.
        for name, optimizer in self._optimizers:
            self._add_stateful(name, NamedOptimizer(optimizer, name, self._modules, saved))

    def _add(self, name: str, container: Any, key: Any) -> None:
        value = container[key]
        if isinstance(value, Tensor):
            self._add_entry(name, container, key)
        elif isinstance(value, Optimizer):
            self._optimizers.append((name, value))
        elif _is_stateful(value):
            self._add_stateful(name, value)
        elif isinstance(value, Mapping) or _needs_filling(value):
            self._containers.add(name)
            for inner in list(value) if isinstance(value, Mapping) else range(len(value)):
                self._add(f"{name}.{inner}", value, inner)
        else:
            self._add_entry(name, container, key)

    def _add_entry(self, name: str, container: Any, key: Any) -> None:
        if name in self.entries:
            raise ValueError(f"two entries of the state have the name {name!r}")
        if isinstance(container, tuple) and not isinstance(container[key], Tensor):
            raise TypeError(f"{name!r} is in a tuple with tensors, where a load cannot set it")
        self.entries[name], self._places[name] = container[key], (container, key)

    def _add_stateful(self, name: str, owner: Any) -> None:
        if isinstance(owner, nn.Module):
            self._modules[name] = owner
            if self._saved is not None and any(each.is_meta for each in owner.parameters()):
                raise ValueError(f"{name!r} is on the meta device; call its to_empty() first")
        own = [owner.state_dict()]
        self._stateful.append((owner, own))
        self._add(name, own, 0)

    def without_room(self) -> set[str]:
        """The saved entries that lie in one of this state's containers, which lacks them."""
        assert self._saved is not None
        names = self._saved.state_dict_metadata.keys() - self.entries.keys()
        return {name for name in names if not self._containers.isdisjoint(_prefixes(name))}

    def finish_loading(self, changed: Mapping[str, Any]) -> None:
        for name, value in changed.items():
            container, key = self._places[name]
            container[key] = value
        for owner, (loaded,) in self._stateful:
            owner.load_state_dict(loaded)


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and isinstance(value, Stateful)


def _needs_filling(value: object) -> bool:
    """A list without tensors or their owners is one value, and so may have any length."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_needs_filling, value))
    return isinstance(value, Tensor) or _is_stateful(value)


def _prefixes(name: str) -> list[str]:
    return [name[:end] for end, letter in enumerate(name) if letter == "."]


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, DTensor):
            raise TypeError("only one rank's shard of a DTensor inside it would be kept")
        return NotImplemented


def encode_value(name: str, value: object) -> bytes:
    try:
        _ValuePickler(stream := io.BytesIO()).dump(value)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TypeError(f"cannot save {name!r}, a {type(value).__name__}: {error}") from error
    return stream.getvalue()


def describe(value: Any) -> object:
    """What a plan for saving `value` depends on. Planning costs more than a small copy does."""
    if type(value) is DTensor and type(value._local_tensor) is Tensor:
        return value._spec
    if type(value) in (Tensor, nn.Parameter) and not hasattr(value, "global_shape"):
        if value.layout != torch.strided or value.is_quantized:
            raise TypeError("sparse and quantized tensors cannot be saved")
        return value.shape, value.dtype
    plans_itself = isinstance(value, Tensor) or hasattr(value, "__create_write_items__")
    return object() if plans_itself else None
