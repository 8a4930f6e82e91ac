"""An optimizer's state under its parameters' names, which hold in any placement of experts."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.optim import Optimizer

from closeranks.torch._moe import guards

_OF_PARAMETERS = ("params", "param_names")


class NamedOptimizer:
    """A new optimizer has no state to fill, so for loading this makes room for what was saved."""

    def __init__(
        self,
        optimizer: Optimizer,
        key: str,
        modules: Mapping[str, nn.Module],
        saved: Metadata | None,
    ) -> None:
        self._optimizer, self._key, self._saved = optimizer, key, saved
        self._own = optimizer.state_dict()
        names = {
            id(parameter): f"{path}.{name}"
            for path, module in modules.items()
            for name, parameter in module.named_parameters()
        }
        indices, parameters = (
            list(itertools.chain.from_iterable(group["params"] for group in groups))
            for groups in (self._own["param_groups"], optimizer.param_groups)
        )
        if guards.any_is_expert(each for each in parameters if id(each) not in names):
            raise ValueError(f"{key!r} has experts, so the state must also hold their model")
        self._indices: dict[str, int] = {}
        self._parameters: dict[str, Tensor] = {}
        for index, parameter in zip(indices, parameters, strict=True):
            name = names.get(id(parameter), str(index))
            self._indices[name], self._parameters[name] = index, parameter

    def state_dict(self) -> dict[str, Any]:
        own = self._own["state"]
        state = {name: own[index] for name, index in self._indices.items() if index in own}
        return self._own | {
            "state": state if self._saved is None else self._room_for(self._saved, state),
            # Parameters' names differ between placements of experts.
            "param_groups": {
                number: {key: value for key, value in group.items() if key not in _OF_PARAMETERS}
                | dict.fromkeys(self._saved_keys(f"param_groups.{number}.") - group.keys())
                for number, group in enumerate(self._own["param_groups"])
            },
            # A parameter may have no state yet, which differs from not having been saved.
            "parameters": dict.fromkeys(self._indices),
        }

    def load_state_dict(self, loaded: dict[str, Any]) -> None:
        del loaded["parameters"]
        loaded["state"] = {self._indices[name]: each for name, each in loaded["state"].items()}
        loaded["param_groups"] = [
            loaded["param_groups"][number] | {key: own[key] for key in _OF_PARAMETERS if key in own}
            for number, own in enumerate(self._own["param_groups"])
        ]
        self._optimizer.load_state_dict(loaded)

    def _saved_keys(self, path: str) -> set[str]:
        """Of plain values, such as the initial_lr that a scheduler adds."""
        entries = self._saved.state_dict_metadata.items() if self._saved else ()
        prefix = f"{self._key}.{path}"
        plain = (name for name, each in entries if not isinstance(each, TensorStorageMetadata))
        return {name.removeprefix(prefix) for name in plain if name.startswith(prefix)}

    def _room_for(self, saved: Metadata, present: dict[str, Any]) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for name in self._parameters:
            if f"{self._key}.parameters.{name}" not in saved.state_dict_metadata:
                raise ValueError(
                    f"the snapshot has no parameter {name!r} in {self._key!r}. Parameters are "
                    "named by the models in the state, so pass the same ones as to save()"
                )
        prefix = f"{self._key}.state."
        for whole, entry in saved.state_dict_metadata.items():
            if not whole.startswith(prefix):
                continue
            words = whole.removeprefix(prefix).split(".")
            for end in range(1, len(words)):
                if (name := ".".join(words[:end])) not in self._parameters:
                    continue
                room = present.get(name, {}).get(words[end])
                if room is None and end + 1 < len(words):
                    raise ValueError(f"{whole!r} is nested, so take a step before loading it")
                if room is None and isinstance(entry, TensorStorageMetadata):
                    room = _new_tensor(whole, entry, self._parameters[name])
                state.setdefault(name, {})[words[end]] = room
        return state


def _new_tensor(name: str, saved: TensorStorageMetadata, parameter: Tensor) -> Tensor:
    if saved.size == parameter.shape:
        return torch.empty_like(parameter, dtype=saved.properties.dtype)
    if len(saved.chunks) > 1:
        raise ValueError(f"{name!r} is not sharded as its parameter, so take a step before loading")
    return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")
