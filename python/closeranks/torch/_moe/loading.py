"""Reads part of a checkpoint through transformers' loader, which converts each family's format."""

import collections
import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from closeranks.torch._moe.layout import find_experts, stacked_parameters

_SEQUENTIAL = "HF_DEACTIVATE_ASYNC_LOAD"


def build_skeleton(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """The model on the meta device, as from_pretrained has it before it loads."""
    with contextlib.ExitStack() as contexts:
        for context in kind.get_init_context(dtype, False, False, None, config):
            contexts.enter_context(context)
        return kind(copy.deepcopy(config))


def read_config(name: str) -> tuple[Any, Any]:
    """Returns the model's class and its configuration."""
    if name.startswith(("/", ".")) and not os.path.isdir(name):  # No name of the hub does.
        raise FileNotFoundError(f"cannot load {name}: there is no such folder")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"cannot load {name}: its weights are quantized")
    named = getattr(transformers, (config.architectures or ["-"])[0], None)
    if kind := named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None):
        return kind, config
    raise ValueError(f"cannot load {name}: transformers has no class {config.architectures}")


@dataclass
class Checkpoint:
    """The safetensors files of a model, and the dtype that it is loaded in."""

    kind: Any
    config: Any
    dtype: torch.dtype
    # Each file's size and time of change, or None if its name is never used for other contents.
    files: dict[str, tuple[int, int] | None]

    @classmethod
    def find(cls, name: str, kind: Any, config: Any, dtype: Any) -> "Checkpoint":
        """Downloads the files, unless `name` is a folder or they are cached."""
        explicit = vars(config).pop("transformers_weights", None)
        paths, index = modeling_utils._get_resolved_checkpoint_files(
            name, None, None, True, {}, False, explicit
        )
        config, dtype = modeling_utils._get_dtype(dtype, paths, config, index, None, True)
        config.name_or_path = name
        return cls(kind, config, dtype, {os.path.abspath(x): _stamp(x) for x in paths or ()})

    @classmethod
    def saved_from(cls, model: Any, paths: list[str]) -> "Checkpoint":
        return cls(type(model), copy.deepcopy(model.config), model.dtype, dict.fromkeys(paths))

    def is_unchanged(self) -> bool:
        files = self.files.items()
        return all(os.path.exists(path) and stamp in (None, _stamp(path)) for path, stamp in files)

    @torch.inference_mode(False)
    def load_without_experts(self) -> Any:
        """Returns the model, with its experts on the meta device."""
        model = build_skeleton(self.kind, self.config, self.dtype)
        stacked = stacked_parameters(find_experts(model))
        settings, report = self._load(model, lambda others, _: others)
        report.missing_keys -= stacked.keys()
        report = model._finalize_model_loading(model, settings, report)
        self._require(report.missing_keys)
        if model.can_generate():
            with contextlib.suppress(OSError):  # Without the file, the model's config applies.
                name = self.config.name_or_path
                model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        return model.eval()

    @torch.inference_mode(False)
    def load_experts(self, experts: Sequence[int]) -> dict[str, Tensor]:
        """Returns each stacked parameter with only these experts, whose ids must ascend."""
        model = build_skeleton(self.kind, self.config, self.dtype)
        stacked = stacked_parameters(find_experts(model))

        def choose(_others: object, sources: dict[tuple[str, Any], list[_Stored]]) -> list[_Stored]:
            return [
                each
                for (name, _), stored in sources.items()
                for each in _select(name, stacked[name], stored, experts)
            ]

        for name, whole in stacked.items():
            path, _, leaf = name.rpartition(".")
            part = whole.new_empty(len(experts), *whole.shape[1:])
            setattr(model.get_submodule(path), leaf, nn.Parameter(part))
        self._load(model, choose)
        loaded = {name: model.get_parameter(name).detach() for name in stacked}
        self._require({name for name, tensor in loaded.items() if tensor.is_meta})
        return loaded

    def _load(self, model: Any, choose: Callable[..., list["_Stored"]]) -> tuple[Any, Any]:
        """Loads choose(other tensors, experts' tensors by parameter and pattern) into `model`."""
        if not self.is_unchanged():
            folder = os.path.dirname(min(self.files))
            raise OSError(f"the model's files in {folder} have changed, or are not on this host")
        mapping: list[Any] = get_model_conversion_mapping(model)
        settings = modeling_utils.LoadStateDictConfig(
            pretrained_model_name_or_path=self.config.name_or_path,
            dtype=self.dtype,
            dtype_plan=model._get_dtype_plan(self.dtype),
            weight_mapping=mapping,
        )
        with contextlib.ExitStack() as files, _loading_sequentially():
            stored = []
            for path in self.files:
                file = files.enter_context(safe_open(path, "pt", backend="pread"))
                stored += [_Stored(path, file, key) for key in file.keys()]  # noqa: SIM118
            chosen = {each.key: each for each in choose(*_classify(model, mapping, stored))}
            load = core_model_loading.convert_and_load_state_dict_in_model
            return settings, load(model, chosen, settings)[0]

    def _require(self, missing: set[str]) -> None:
        # transformers would initialise them at random, and so differently on each rank.
        if missing:
            raise ValueError(
                f"the checkpoint of {self.config.name_or_path} has no weights of the right shape "
                f"for {len(missing)} of the model's tensors, such as {min(missing)}"
            )


@dataclass
class _Stored:
    """A tensor in a file, or some experts of it. The loader reads it with `[...]`."""

    path: str
    file: Any
    key: str
    experts: Sequence[int] | None = None

    def __getitem__(self, _everything: object) -> Tensor:
        if self.experts is None:
            whole: Tensor = self.file.get_tensor(self.key)
            return whole.clone()  # In torch's own memory, which is aligned for its kernels.
        # pread would read the whole tensor. A mapping counts as memory only until it is closed.
        with safe_open(self.path, "pt") as file:
            stacked = file.get_slice(self.key)
            return torch.cat([stacked[each : each + 1] for each in self.experts])


def _classify(
    model: Any, mapping: list[Any], stored: list[_Stored]
) -> tuple[list[_Stored], dict[tuple[str, Any], list[_Stored]]]:
    """Goes through the keys in the loader's order, and renames them as the loader does."""
    stacked, state = stacked_parameters(find_experts(model)), model.state_dict()
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    others, of_experts = [], collections.defaultdict(list)
    for each in sorted(stored, key=lambda each: core_model_loading.dot_natural_key(each.key)):
        name, pattern = core_model_loading.rename_source_key(
            each.key, renamings, converters, model.base_model_prefix, state
        )
        if name not in state and each.key in state:
            name, pattern = each.key, None
        if name in stacked:
            of_experts[name, pattern].append(each)
        else:
            others.append(each)
    return others, of_experts


def _select(
    name: str, whole: Tensor, stored: list[_Stored], experts: Sequence[int]
) -> list[_Stored]:
    """A checkpoint has one tensor for all experts, or a list that fills one parameter or more."""
    shape = stored[0].file.get_slice(stored[0].key).get_shape()
    if len(stored) == 1 and len(shape) == whole.dim() and shape[0] == len(whole):
        stored[0].experts = experts
        return stored
    if len(shape) == whole.dim() - 1 and len(stored) % len(whole) == 0:
        return [stored[run + each] for run in range(0, len(stored), len(whole)) for each in experts]
    raise ValueError(
        f"{name} has {len(whole)} experts, but the checkpoint has {len(stored)} tensors of the "
        f"shape {shape} for them, starting with {stored[0].key}"
    )


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _loading_sequentially() -> Iterator[None]:
    """The loader's threads read far ahead of its conversions, which can double the memory."""
    before = os.environ.get(_SEQUENTIAL)
    os.environ[_SEQUENTIAL] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SEQUENTIAL]
        else:
            os.environ[_SEQUENTIAL] = before
