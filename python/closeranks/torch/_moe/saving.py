"""Writes a whole checkpoint from rank 0, which gathers one layer's matrix at a time."""

import collections
import contextlib
import copy
import fcntl
import functools
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from closeranks import Communicator, Error, _native
from closeranks.torch._messages import exchange, run_together
from closeranks.torch._moe.layers import Layers
from closeranks.torch._moe.loading import Checkpoint, build_skeleton
from closeranks.torch._moe.stack import Stack

_INDEX = "model.safetensors.index.json"


def save(layers: Layers, folder: str | os.PathLike[str], comm: Communicator) -> Checkpoint:
    model: Any = layers.model
    call = f"the call of save_pretrained to {os.path.normpath(folder)}"
    _native.with_context(comm, call).barrier()
    holders = layers.experts.placement
    if lost := [expert for expert, ranks in enumerate(holders) if not ranks]:
        raise Error(f"save_pretrained: no rank holds experts {lost}; call rebalance first")
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"save_pretrained needs a model of transformers, not {type(model).__name__}"
        )

    # A family may store the same matrix of a layer's several experts modules as one list.
    groups: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for name in layers.stacks:
        groups[re.sub(r"(\.\d+)\.\D*$", r"\1", name), name.rpartition(".")[2]].append(name)
    writer = _Writer(layers, Path(folder).expanduser().absolute(), 1 + len(groups))

    def on_root(action: Callable[[], object]) -> None:
        run_together(comm, "save_pretrained", action if comm.rank == 0 else lambda: None)

    with writer.resources:
        on_root(writer.begin)
        for names in groups.values():
            gathered = {name: _gather(layers.stacks[name], holders, comm) for name in names}
            on_root(functools.partial(writer.write, gathered))
            del gathered
        on_root(writer.commit)
    files = exchange(comm, [writer.files or None] * comm.size)[0]
    return Checkpoint.saved_from(model, files)


def _gather(stack: Stack, holders: list[list[int]], comm: Communicator) -> Tensor:
    whole = stack.new_whole(len(holders) if comm.rank == 0 else 0)
    for expert, (sender, *_) in enumerate(holders):
        piece = stack[str(expert)].detach()[None] if sender == comm.rank else whole[:0]
        splits = [int(rank == sender) for rank in range(comm.size)]
        comm.gather(piece, splits=splits, out=whole[expert, None] if comm.rank == 0 else None)
    return whole


class _Writer:
    """Until commit(), it writes only to a staging folder inside `folder`."""

    def __init__(self, layers: Layers, folder: Path, shards: int) -> None:
        self.resources = contextlib.ExitStack()
        self.files: list[str] = []
        self._layers, self._folder, self._shards = layers, folder, shards
        self._staging = folder / ".closeranks-staging"
        # New names, so that no file of the earlier checkpoint is overwritten.
        self._prefix = f"model-{secrets.token_hex(4)}"
        self._weight_map: dict[str, str] = {}
        self._bytes = 0

    def begin(self) -> None:
        """Writes the configuration and all but the experts."""
        model: Any = self._layers.model
        self._skeleton = build_skeleton(type(model), model.config, model.dtype)
        self._skeleton._weight_conversions = getattr(model, "_weight_conversions", None)
        state = {name: each.detach() for name, each in self._layers.replicated_state().items()}
        for name, expected in self._skeleton.state_dict().items():
            fits = name in state and state[name].shape == expected.shape
            if not fits and name not in self._layers.stacks:
                raise ValueError(
                    f"the model's {name} is missing or is not of the shape that its config gives, "
                    "so transformers could not load it. Merge any adapters first"
                )
        for name in model._keys_to_ignore_on_save or ():
            state.pop(name, None)

        self._folder.mkdir(parents=True, exist_ok=True)
        # Copies of a model along another axis of a mesh may all save to this folder.
        self._descriptor = os.open(self._folder, os.O_RDONLY)
        self.resources.callback(os.close, self._descriptor)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        self.resources.callback(shutil.rmtree, self._staging, ignore_errors=True)

        config = copy.deepcopy(model.config)
        config.dtype, config.architectures = model.dtype, [type(model).__name__]
        config.save_pretrained(self._staging)
        if model.can_generate():
            model.generation_config.save_pretrained(self._staging)
        self.write(remove_tied_weights_from_state_dict(state, model))

    def write(self, state: dict[str, Tensor]) -> None:
        name = f"{self._prefix}-{len(self.files) + 1:05}-of-{self._shards:05}.safetensors"
        stored = revert_weight_conversion(self._skeleton, state)
        stored = {key: tensor.contiguous() for key, tensor in stored.items()}
        save_file(stored, self._staging / name, {"format": "pt"})
        _sync(self._staging / name)
        self.files.append(str(self._folder / name))
        self._weight_map |= dict.fromkeys(stored, name)
        self._bytes += sum(tensor.nbytes for tensor in stored.values())

    def commit(self) -> None:
        """One rename changes the config and the weights together. The rest restores usual names."""
        index = {"metadata": {"total_size": self._bytes}, "weight_map": self._weight_map}
        config = json.loads((self._staging / "config.json").read_text())
        own_index = f"{self._prefix}.safetensors.index.json"
        for path in self.files:
            os.replace(self._staging / Path(path).name, path)
        self._publish(own_index, index)
        self._publish("config.json", config | {"transformers_weights": own_index})

        if (generation := self._staging / "generation_config.json").exists():
            self._publish(generation.name, json.loads(generation.read_text()))
        self._publish(_INDEX, index)
        (self._folder / "model.safetensors").unlink(missing_ok=True)
        self._publish("config.json", config)
        for pattern in ("model-*-of-*.safetensors", "model-*.safetensors.index.json"):
            for earlier in self._folder.glob(pattern):
                if str(earlier) not in self.files:
                    earlier.unlink()

    def _publish(self, name: str, content: object) -> None:
        """Replaces the file, once all earlier changes are on the disk."""
        (self._staging / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
        _sync(self._staging / name)
        os.fsync(self._descriptor)
        os.replace(self._staging / name, self._folder / name)
        os.fsync(self._descriptor)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
