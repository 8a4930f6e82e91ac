"""Lets the Trainer of transformers outlive its ranks."""

import operator
from typing import Any

import torch.distributed as dist

from closeranks.torch._registry import communicator
from closeranks.torch._snapshot.snapshot import Snapshot


def make_elastic(trainer: Any, *, copies: int = 1, snapshot_steps: int = 1) -> None:
    """Has `trainer.train()` go on without ranks that fail, and take in their replacements.

    Every `snapshot_steps` steps it saves a Snapshot with `copies`, and admits whoever waits.
    A sharded model needs the Trainer's `model_init`, which is called after each change of members.
    """
    from transformers import Trainer

    from closeranks.torch._trainer.elastic import ElasticTrainer

    if not isinstance(trainer, Trainer):
        raise TypeError(f"make_elastic takes a Trainer of transformers, not {type(trainer)}")
    if operator.index(snapshot_steps) < 1:
        raise ValueError(f"snapshot_steps is {snapshot_steps}, but must be 1 or more")
    Snapshot(copies)  # It checks the number.
    if obstacle := _obstacle(trainer):
        raise ValueError(f"make_elastic: {obstacle}")
    if not isinstance(trainer, ElasticTrainer):
        kind = type(trainer)
        trainer.__class__ = type(kind.__name__, (ElasticTrainer, kind), {})
    trainer.set_up_recovery(copies, snapshot_steps)  # type: ignore[attr-defined]


def _obstacle(trainer: Any) -> str | None:
    args = trainer.args
    if not dist.is_initialized():
        return 'call init_process_group("closeranks") before making the TrainingArguments'
    if args.world_size != communicator().size or args.parallel_mode.value != "distributed":
        return (
            "the Trainer does not run on this job's ranks. It needs use_cpu=True on CPUs, and "
            "torchrun's variables, which `closeranks run` sets"
        )
    if trainer.is_deepspeed_enabled or trainer.get_tp_size() * trainer.get_cp_size() > 1:
        return "it works with DDP and FSDP2, and not with DeepSpeed, tensor or context parallelism"
    is_sharded = any(hasattr(each, "device_mesh") for each in trainer.model.parameters())
    if (is_sharded or trainer.is_fsdp_enabled) and trainer.model_init is None:
        return "pass the Trainer model_init= in place of model=, so that it can shard a new model"
    if not args.average_tokens_across_devices or args.accelerator_config.split_batches:
        return "it needs average_tokens_across_devices=True, and no split_batches"
    if args.auto_find_batch_size:
        return "auto_find_batch_size would change the global batch size"
    return None
