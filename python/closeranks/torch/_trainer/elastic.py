"""Overrides of the Trainer's methods: it saves a snapshot before each step, and resumes there."""

import dataclasses
import gc
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, set_seed
from transformers.integrations.neftune import deactivate_neftune
from transformers.trainer_callback import ExportableState, TrainerState

from closeranks import Error
from closeranks.torch._recovery import grow, recover
from closeranks.torch._registry import communicator
from closeranks.torch._snapshot.snapshot import Snapshot
from closeranks.torch._trainer.batches import SharedBatches


@dataclasses.dataclass
class _Progress:
    """All that a snapshot needs beside the model and the optimizer."""

    batches_per_step: int
    epoch: int
    step_in_epoch: int
    seconds: float  # Since the first train() began.
    state: TrainerState
    scheduler: dict[str, Any]
    scaler: dict[str, Any] | None
    callbacks: list[dict[str, Any]]
    counters: dict[str, Any]
    unlogged: list[float]  # The loss and the operations since the last log, as the ranks' mean.


_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
_LABELS = ("labels", "shift_labels")


class _Grown(Exception):
    """Leaves the training loop, so that the members start it again with the newcomers."""


class ElasticTrainer(Trainer):
    """It goes before the program's own class, and so has no constructor."""

    # The Trainer assigns more types to these than it declares.
    model: Any
    model_wrapped: Any
    lr_scheduler: Any
    current_flos: Any

    def set_up_recovery(self, copies: int, snapshot_steps: int) -> None:
        self._copies, self._snapshot_steps = copies, snapshot_steps
        self._accumulation = self.args.gradient_accumulation_steps
        self._batches_per_step = self._accumulation * self.args.world_size
        self._model_is_new = True
        self._resumed: _Progress | None = None
        self._unpadded = 0  # This rank's micro-batches left in the step. Below 0 in its padding.
        self._counted: int | None = None

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **options: Any) -> Any:  # type: ignore[override]
        if trial is not None:
            raise ValueError("an elastic Trainer cannot search for hyperparameters")
        self._snapshot, self._began_at = Snapshot(self._copies), time.time()
        evaluates_first = self.args.eval_on_start
        while True:
            members = communicator().members
            try:
                found: dict[str, Any] = {"progress": None}
                self._snapshot.load(found)
                self._resumed = found["progress"]
                if self._resumed:
                    self._batches_per_step = self._resumed.batches_per_step
                    self._began_at = min(self._began_at, time.time() - self._resumed.seconds)
                self.args.eval_on_start = evaluates_first and not self._resumed
                output = super().train(None if self._resumed else resume_from_checkpoint, **options)
                communicator().barrier()  # All survivors return, or none does.
                del self._snapshot
                return output
            except _Grown:
                pass
            except Error:
                recover()
                if communicator().members == members:
                    raise  # No rank was lost, so the step would fail again.
            finally:
                self.args.eval_on_start = evaluates_first
            self._drop_wrappers()

    def _drop_wrappers(self) -> None:
        self._model_is_new = False
        vars(self).pop("_eval_dataloaders", None)
        if self.model_init is not None:
            return
        if isinstance(self.model_wrapped, DistributedDataParallel):
            self.model_wrapped._remove_autograd_hooks()
        if getattr(self, "neftune_hook_handle", None):
            deactivate_neftune(self.model, self.neftune_hook_handle, self.accelerator)
            self.neftune_hook_handle = None
        self.model = self.model_wrapped = self.accelerator.unwrap_model(
            self.model_wrapped, keep_fp32_wrapper=False, keep_torch_compile=False
        )

    def call_model_init(self, trial: Any = None) -> Any:
        """Sharding a model takes all ranks, and a newcomer has done it in its constructor."""
        if not self._model_is_new:
            self.accelerator.free_memory()
            handler = self.callback_handler
            handler.model = handler.optimizer = handler.lr_scheduler = None
            self.model = self.model_wrapped = self.optimizer = self.lr_scheduler = None
            gc.collect()  # FSDP's modules are in cycles.
            self.model = self.model_wrapped = super().call_model_init(trial)
            if getattr(self.model, "config", None) is not None:
                self.model.config.use_cache = self.args.use_cache
        self._model_is_new = False
        sharded = getattr(self.model, "is_distributed_loading_by_transformers", False)
        self.is_distributed_loading_by_transformers, self._mixed_mesh_grads = sharded, None
        return self.model

    def get_train_dataloader(self) -> Any:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        args.gradient_accumulation_steps = self._accumulation  # Grouping by length depends on it.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            loader = super().get_train_dataloader()
        rank, size = args.process_index, args.world_size
        self._batches = SharedBatches(loader, seed, self._batches_per_step, rank, size)
        args.gradient_accumulation_steps = self._batches.accumulation
        return self._batches.loader_like(loader)

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(self._train_batch_size * self._batches_per_step)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, *rest: Any
    ) -> tuple[int, int]:
        position = super()._init_training_state(max_steps, steps_per_epoch, epochs, *rest)
        if not self._resumed:
            return position
        self.state = self._resumed.state
        self.state.init_training_references(self, max_steps, epochs, None)  # type: ignore[no-untyped-call]
        # The step that is taken again may have rotated that checkpoint away.
        if (best := self.state.best_model_checkpoint) and not communicator().all_reduce(
            torch.tensor(os.path.isdir(best)), "or"
        ):
            state = self.state
            state.best_model_checkpoint = state.best_metric = state.best_global_step = None
        # Or a model_init, for which the Trainer seeds again, would bring back the first masks.
        set_seed(self.args.seed + self.state.global_step)
        return self._resumed.epoch, self._resumed.step_in_epoch * self._batches.accumulation

    def _prepare_for_training(self, *arguments: Any) -> Any:
        prepared = super()._prepare_for_training(*arguments)  # type: ignore[no-untyped-call]
        if self._resumed:
            self._snapshot.load({"model": self.model, "optimizer": self.optimizer})
            self.lr_scheduler.load_state_dict(self._resumed.scheduler)
            if self._resumed.scaler:
                self.accelerator.scaler.load_state_dict(self._resumed.scaler)
        return prepared

    def _run_epoch(self, **options: Any) -> None:  # type: ignore[override]
        is_first = options["epoch"] == options["epochs_trained"]
        skipped = options["steps_trained_in_current_epoch"] if is_first else 0
        self._step_in_epoch = skipped // self._batches.accumulation
        self._epoch, options["start_time"] = options["epoch"], self._began_at
        self._batches.begin_epoch(self._epoch, self._step_in_epoch)
        self._just_resumed = self._resumed is not None
        if resumed := self._resumed:
            self._resumed = None
            options["resume_from_checkpoint"] = ""  # Anything but None makes the loop skip.
            vars(self).update(resumed.counters)
            self._tr_loss += resumed.unlogged[0]
            self.current_flos = resumed.unlogged[1]
            for callback, saved in zip(self._exportable(), resumed.callbacks, strict=True):
                vars(callback).update(saved)
        # The data's position is the snapshot's, whatever was asked for a checkpoint on disk.
        skips = self.args.ignore_data_skip
        self.args.ignore_data_skip = skips and not resumed
        try:
            super()._run_epoch(**options)  # type: ignore[no-untyped-call]
        finally:
            self.args.ignore_data_skip = skips

    def _finalize_training(self, trial: Any, samples: Any, _start_time: float) -> Any:
        return super()._finalize_training(trial, samples, self._began_at)  # type: ignore[no-untyped-call]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # Its sampler skips, and loads no sample to do so.

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint or None)

    def _exportable(self) -> list[Any]:
        return [x for x in self.callback_handler.callbacks if isinstance(x, ExportableState)]

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: Any) -> Any:
        """Each step begins here, after the last one's logging, evaluation and checkpoint."""
        taken = self.state.global_step - self._initial_global_step
        if taken % self._snapshot_steps == 0 and not self._just_resumed:
            self._save_snapshot()
            if communicator().elastic and grow():
                raise _Grown
        self._just_resumed = False
        self._unpadded = self._counted = self._batches.own_in(self._step_in_epoch)
        self._in_step = self._batches.count_in(self._step_in_epoch)
        self._step_in_epoch += 1
        try:
            return super().get_batch_samples(batches, count, device)
        finally:
            self._counted = None

    def _save_snapshot(self) -> None:
        unlogged = torch.tensor([self._tr_loss.item(), self.current_flos], dtype=torch.float64)
        scaler = self.accelerator.scaler
        progress = _Progress(
            self._batches_per_step,
            self._epoch,
            self._step_in_epoch,
            time.time() - self._began_at,
            self.state,
            self.lr_scheduler.state_dict(),
            scaler.state_dict() if scaler else None,
            [each.state().get("attributes", {}) for each in self._exportable()],
            {name: getattr(self, name) for name in _COUNTERS},
            communicator().all_reduce(unlogged, "avg").tolist(),
        )
        self._snapshot.save(
            {"model": self.model, "optimizer": self.optimizer, "progress": progress}
        )

    def _get_num_items_in_batch(self, batches: list[Any], device: Any) -> Any:
        """Evaluation calls this too. Padding has no labels to count."""
        real = len(batches) if self._counted is None else self._counted
        ignored = [
            {key: torch.full_like(each[key], -100) for key in _LABELS if key in each}
            for each in batches[real:]
        ]
        return super()._get_num_items_in_batch(batches[:real] + ignored, device)

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        # The loss is divided by this, and the gradients are then averaged over the ranks.
        self.current_gradient_accumulation_steps = self._in_step / self.args.world_size
        self._unpadded -= 1
        if self._unpadded >= 0:
            return super().training_step(*arguments, **options)
        backward, weighted = self.accelerator.backward, []

        def backward_without_weight(loss: torch.Tensor, **more: Any) -> None:
            weighted.append(backward(loss * 0, **more))

        self.accelerator.backward = backward_without_weight
        try:
            loss = super().training_step(*arguments, **options)
        finally:
            del self.accelerator.backward
        if not weighted:
            raise RuntimeError("an elastic Trainer's training_step must call accelerator.backward")
        return loss * 0

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) if self._unpadded >= 0 else 0

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self._unpadded < 0:
            inputs = {key: x[:0] for key, x in inputs.items() if isinstance(x, torch.Tensor)}
        super()._track_num_input_tokens(inputs)  # type: ignore[no-untyped-call]
