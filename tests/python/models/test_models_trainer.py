"""transformers' Trainer through a loss and a replacement, against the stock Trainer."""

import collections
import json
import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.distributed.configuration_utils import DistributedConfig

from _closeranks_entry_points import on_torch_import
from closeranks import RankFailure
from closeranks.torch import communicator, grow, make_elastic, recover
from closeranks.torch._trainer import elastic
from launching import wait_until
from ranks import run_ranks
from torch_jobs import die, run_elastic, run_job

SIZE, STEPS_PER_EPOCH, EPOCHS = 3, 4, 2
# Three ranks have a micro-batch of two samples each, so one of two ranks needs padding.
SAMPLES = STEPS_PER_EPOCH * SIZE * 2


def make_data(count=SAMPLES):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(0, 64, (count, 9), generator=generator)
    ids[:, 0] = torch.arange(count)
    labels = ids.masked_fill(torch.arange(9) > 2 + ids[:, :1] % 7, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    return tmp_path


def make_trainer(folder, name, kind, data=None, trainer=Trainer, **changes):
    def sharded():
        layout = DistributedConfig(fsdp_size=dist.get_world_size())
        return LlamaForCausalLM.from_pretrained(folder / "model", distributed_config=layout)

    options = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 1,
        "num_train_epochs": EPOCHS,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "logging_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "include_num_input_tokens_seen": "all",
    }
    args = TrainingArguments(str(folder / name), **options | changes)
    data = data or make_data()
    # The Trainer's evaluation loss depends on the size, unless all ranks get equally many labels.
    held_out = [each | {"labels": each["input_ids"]} for each in data[:6]]
    if kind == "fsdp":
        return trainer(model_init=sharded, args=args, train_dataset=data, eval_dataset=held_out)
    model = LlamaForCausalLM.from_pretrained(folder / "model")
    return trainer(model, args, train_dataset=data, eval_dataset=held_out)


def outcome(trainer, **options):
    trainer.train(**options)
    trainer.save_model()
    keys = ("step", "loss", "eval_loss", "learning_rate", "train_loss", "num_input_tokens_seen")
    return [{key: log[key] for key in keys if key in log} for log in trainer.state.log_history]


def assert_same_run(folder, found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    weights = [load_file(folder / name / "model.safetensors") for name in ("ours", "stock")]
    assert_close(*weights, rtol=0, atol=1e-4)


class MeanLoss(Trainer):
    """Its loss is a micro-batch's mean, as with a model that takes no count of tokens."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model.train()(**inputs).loss / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class ShortFirstEpoch(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2


class Witness(TrainerCallback):
    """Records the samples of each attempt at a step, and kills member 0 in one."""

    def __init__(self, trainer, folder, fatal_step):
        self.folder, self.fatal_step, self.samples = folder, fatal_step, []
        step = trainer.training_step

        def recording_step(model, inputs, *rest):
            loss = step(model, inputs, *rest)
            if loss != 0:
                self.samples += inputs["input_ids"][:, 0].tolist()
            return loss

        trainer.training_step = recording_step

    def on_step_begin(self, args, state, control, **_):
        self.samples = []
        if state.global_step == self.fatal_step and communicator().members[dist.get_rank()] == 0:
            die()

    def on_step_end(self, args, state, control, **_):
        record = self.folder / f"seen-{state.global_step - 1}-{args.world_size}-{dist.get_rank()}"
        record.write_text(json.dumps(self.samples))


def run_with_replacement(folder, kind, monkeypatch, fatal_step=1, **options):
    """The newcomer is admitted before step 6, which is in the second epoch."""

    def body(process):
        os.environ.update(WORLD_SIZE=str(SIZE), LOCAL_WORLD_SIZE=str(SIZE))
        if process == SIZE:
            wait_until(lambda: any(folder.glob("seen-5-*")))
            os.environ.update(RANK="0", LOCAL_RANK="0", CLOSERANKS_JOIN="1")
            on_torch_import()
        dist.init_process_group("closeranks")
        trainer = make_trainer(folder, "ours", kind, **options)
        make_elastic(trainer)

        def grow_in_time():
            return grow(SIZE - dist.get_world_size() if trainer.state.global_step == 6 else 0)

        monkeypatch.setattr(elastic, "grow", grow_in_time)
        trainer.add_callback(Witness(trainer, folder, fatal_step))
        return outcome(trainer)

    env = {"CLOSERANKS_ELASTIC": "1"}
    return run_ranks(SIZE + 1, body, env=env, may_die=[0], timeout=200)[1:]


def samples_by_epoch(folder, steps_per_epoch):
    epochs, sizes = collections.defaultdict(list), {}
    for record in folder.glob("seen-*"):
        step, size, _ = map(int, record.name.split("-")[1:])
        epochs[step // steps_per_epoch] += json.loads(record.read_text())
        sizes[step] = size
    return [sorted(each) for each in epochs.values()], [sizes[step] for step in sorted(sizes)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ddp", {"eval_strategy": "steps", "eval_steps": 3, "trainer": MeanLoss}),
        ("fsdp", {"eval_strategy": "epoch", "eval_on_start": True}),
    ],
)
def test_it_loses_a_rank_and_regains_one(folder, kind, options, monkeypatch):
    stock = run_job(SIZE, lambda _: outcome(make_trainer(folder, "stock", kind, **options)))[0]
    logs = run_with_replacement(folder, kind, monkeypatch, **options)
    assert logs[0] == logs[1] == logs[2]
    assert_same_run(folder, logs[0], stock)
    epochs, sizes = samples_by_epoch(folder, STEPS_PER_EPOCH)
    assert sizes == [3, 2, 2, 2, 2, 2, 3, 3]
    assert epochs == [list(range(SAMPLES))] * EPOCHS


def test_a_ragged_last_step_sees_each_sample_once(folder, monkeypatch):
    options = {"data": make_data(39), "gradient_accumulation_steps": 2}
    # One process has the same micro-batches, and does not repeat samples to fill the last step.
    alone = options | {"gradient_accumulation_steps": 2 * SIZE}
    stock = run_job(1, lambda _: outcome(make_trainer(folder, "stock", "ddp", **alone)))[0]
    logs = run_with_replacement(folder, "ddp", monkeypatch, fatal_step=3, **options)
    assert_same_run(folder, logs[0], stock)
    assert samples_by_epoch(folder, 4)[0] == [list(range(39))] * EPOCHS


def test_it_resumes_from_disk_and_then_from_memory(folder):
    saving = {"save_strategy": "steps", "save_steps": 3}
    stock = run_job(SIZE, lambda _: outcome(make_trainer(folder, "stock", "ddp", **saving)))[0]

    def body(rank):
        make_elastic(trainer := make_trainer(folder, "ours", "ddp"), snapshot_steps=2)
        trainer.add_callback(Witness(trainer, folder, fatal_step=6))
        return outcome(trainer, resume_from_checkpoint=str(folder / "stock/checkpoint-3"))

    logs = run_job(SIZE, body, env={"CLOSERANKS_ELASTIC": "1"}, may_die=[0], timeout=200)[1]
    assert_same_run(folder, logs[2:-1], stock[2:-1])


def test_an_epoch_that_was_cut_short_stays_so(folder):
    def body(name, rank):
        trainer = make_trainer(folder, name, "ddp", ignore_data_skip=True)
        trainer.add_callback(ShortFirstEpoch())
        if name == "ours":
            make_elastic(trainer)
            trainer.add_callback(Witness(trainer, folder, fatal_step=3))
        return outcome(trainer), trainer.state.epoch

    stock = run_job(SIZE, lambda rank: body("stock", rank))[0]
    ours = run_elastic(SIZE, lambda rank: body("ours", rank), may_die=[0], timeout=200)[1]
    assert_same_run(folder, ours, stock)


def test_accelerates_loaders_raise_and_new_ones_have_all_samples():
    def body(rank):
        def prepared():
            return Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(12)))

        old = prepared()
        dist.barrier()
        if rank == 0:
            die()
        with pytest.raises(RankFailure):
            dist.barrier()
        recover()
        with pytest.raises(RuntimeError, match="BatchSamplerShard was made before"):
            list(old)
        return [int(each) for each in prepared()]

    _, second, third = run_elastic(3, body, may_die=[0])
    assert sorted(second + third) == list(range(12))


def test_what_cannot_survive_is_refused(folder):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(make_data())

    class OwnShare(Trainer):
        def get_train_dataloader(self):
            sampler = torch.utils.data.DistributedSampler(self.train_dataset)
            return torch.utils.data.DataLoader(self.train_dataset, 2, sampler=sampler)

    def body(rank):
        sharded = make_trainer(folder, "ours", "fsdp").model
        args = TrainingArguments(
            str(folder / "ours"), use_cpu=True, max_steps=1, save_strategy="no"
        )
        with pytest.raises(ValueError, match="model_init"):
            make_elastic(Trainer(sharded, args))
        model = LlamaForCausalLM.from_pretrained(folder / "model")
        make_elastic(streaming := Trainer(model, args, train_dataset=Stream()))
        with pytest.raises(ValueError, match="a dataset with indices"):
            streaming.train()
        make_elastic(own := make_trainer(folder, "ours", "ddp", trainer=OwnShare))
        with pytest.raises(ValueError, match="shares out the samples itself"):
            own.train()
        with pytest.raises(ValueError, match="use_cpu=True"):
            make_elastic(make_trainer(folder, "ours", "ddp", use_cpu=False))
        with pytest.raises(TypeError, match="takes a Trainer"):
            make_elastic(model)

    run_job(2, body)
