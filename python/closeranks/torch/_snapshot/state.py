"""A program's nested state as the flat dict that torch's checkpoint planners take."""

import io
import pickle
from collections.abc import Iterable, Mapping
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
        self._places: dict[str, tuple[Any, Any]] = {}
        self._empty_dicts: list[str] = []
        self._stateful: list[tuple[Any, Any]] = []
        # A state_dict() may be a collective, and FSDP2's also puts the sharded parameters back.
        keys = sorted(state, key=lambda key: (isinstance(state[key], Optimizer), str(key)))
        for key in keys:
            owner = state[key]
            if isinstance(owner, Optimizer):
                owner = NamedOptimizer(owner, str(key), state, saved)
            if isinstance(owner, Stateful):
                self._stateful.append((owner, owner.state_dict()))
                self._add(str(key), [self._stateful[-1][1]], 0)
            else:
                self._add(str(key), state, key)
        if saved is not None:
            self._require_room(state, saved)

    def _add(self, name: str, container: Any, key: Any) -> None:
        value = container[key]
        keys: Iterable[Any]
        if isinstance(value, Tensor) or not _is_container(value):
            if name in self.entries:
                raise ValueError(f"two entries of the state have the name {name!r}")
            self.entries[name], self._places[name] = value, (container, key)
            return
        if not value:
            self._empty_dicts.append(f"{name}.")
        keys = value if isinstance(value, Mapping) else range(len(value))
        for inner in keys:
            self._add(f"{name}.{inner}", value, inner)

    def _require_room(self, state: Mapping[Any, Any], saved: Metadata) -> None:
        """torch's own load passes over these two in silence."""
        for key, value in state.items():
            if isinstance(value, nn.Module) and any(each.is_meta for each in value.parameters()):
                raise ValueError(f"{key!r} is on the meta device; call its to_empty() first")
        made = {f"{key}.state." for key, value in state.items() if isinstance(value, Optimizer)}
        prefixes = tuple(set(self._empty_dicts) - made)
        for name in saved.state_dict_metadata:
            if name.startswith(prefixes):
                raise ValueError(
                    f"the state has an empty dict where the snapshot has {name!r}. If that is a "
                    "new optimizer's, pass the optimizer itself in place of its state_dict()"
                )

    def finish_loading(self, changed: Mapping[str, Any]) -> None:
        for name, value in changed.items():
            container, key = self._places[name]
            container[key] = value
        for owner, loaded in self._stateful:
            owner.load_state_dict(loaded)


def _is_container(value: object) -> bool:
    """As in torch's planners, a list without tensors or dicts is one value."""
    if isinstance(value, list):
        return any(isinstance(each, Tensor) or _is_container(each) for each in value)
    return isinstance(value, Mapping)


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
