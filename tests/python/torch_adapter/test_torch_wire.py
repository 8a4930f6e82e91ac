"""DDP and FSDP2 on an 8-bit wire. Over TCP each rank counts as a host."""

import contextlib
import copy
import itertools
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import closeranks as cr
from closeranks.formats import Recipe
from closeranks.torch import (
    communicator,
    compress_all_gather,
    compress_ddp,
    compress_reduce_scatter,
    recover,
)
from clusters import layout
from ranks import FORK, interrupt_once_asleep
from torch_jobs import assert_equal, die, run_elastic, run_job

TCP = {"CLOSERANKS_TRANSPORT": "tcp"}
LENGTHS = [1000, 1, 700, 129, 2000]
# The relative error of Gaussian values that are rounded once.
ERROR = {"e4m3": 0.026, "e5m2": 0.051, "hif8": 0.026, "int8": 0.0066}


class Probe(nn.Module):
    """Its gradient is its input."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(length, dtype=dtype) for length in LENGTHS)

    def forward(self, x):
        pairs = zip(self.parts, x.split(LENGTHS), strict=True)
        return sum((part * piece).sum() for part, piece in pairs)


def gaussian(seed):
    return torch.randn(sum(LENGTHS), generator=torch.Generator().manual_seed(seed))


def average_of(members):
    return sum(gaussian(member).double() for member in members) / len(members)


def compressed(wire, module=None, error_feedback=True, **options):
    # The first step has one bucket. DDP then rebuilds it as several, in another order.
    model = DistributedDataParallel(module or Probe(), bucket_cap_mb=0.002, **options)
    compress_ddp(model, wire, error_feedback=error_feedback)
    return model


def gradient(model, x):
    model.zero_grad()
    model(x).backward()
    return torch.cat([part.grad for part in model.parameters()])


def relative_error(actual, exact):
    return float((actual.detach().double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("hosts", ["aa", "ab", "abaab"])
def test_error_feedback_removes_the_bias(hosts):
    steps, exact = 32, average_of(range(len(hosts)))

    def body(rank):
        results = []
        for wire, error_feedback in itertools.product(["e5m2", "int8"], [False, True]):
            model = compressed(wire, error_feedback=error_feedback)
            gradients = torch.stack([gradient(model, gaussian(rank)) for _ in range(steps)])
            assert model._get_ddp_logging_data()["has_rebuilt_buckets"]
            bias = relative_error(gradients.double().mean(0), exact)
            # Only the last step's rounding may be missing from the sum of all steps.
            assert bias < 2 * ERROR[wire] / steps if error_feedback else bias > 0.9 * ERROR[wire]
            results.append(gradients.numpy().tobytes())
        return results

    with layout(hosts) if len(set(hosts)) > 1 else contextlib.nullcontext():
        assert len(set(map(tuple, run_job(len(hosts), body)))) == 1


def check_formats_and_dtypes(rank):
    exact = average_of([0, 1])
    for wire, format in [("hybrid", "e5m2"), (Recipe("e4m3"), "e4m3"), ("hif8", "hif8")]:
        error = relative_error(gradient(compressed(wire), gaussian(rank)), exact)
        assert ERROR[format] < error < 1.5 * ERROR[format]
    for dtype, feedback in itertools.product([torch.bfloat16, torch.float64], [False, True]):
        model = compressed("int8", Probe(dtype), feedback, gradient_as_bucket_view=True)
        for _ in range(3):
            assert relative_error(gradient(model, gaussian(rank).to(dtype)), exact) < 0.015


def check_the_rebuild_loses_nothing(rank):
    model = compressed("e5m2")
    # The gradients fade, and with them what the last step still owes. Zeros change nothing.
    scales = [1, 0, *(0.8**step for step in range(1, 36))]
    total = sum(gradient(model, gaussian(rank) * scale).double() for scale in scales)
    assert relative_error(total, average_of([0, 1]) * sum(scales)) < 1e-4 / sum(scales)


def check_no_spike_comes_back(rank):
    exact, size = average_of([0, 1]), sum(LENGTHS)
    few = torch.ones(size)
    few[2000:2010] = 1e3
    spikes = [30, 1e4, 1e25, torch.inf, few]
    for wire in ERROR:
        model = compressed(wire)
        for index, spike in enumerate(spikes * 2):
            gradient(model, gaussian(5) * spike if rank <= index % 2 else gaussian(rank))
            if index % 3 == 2:
                assert not gradient(model, torch.zeros(size)).any()
            error = gradient(model, gaussian(rank)) - exact
            assert error.norm() < 2.5 * ERROR[wire] * exact.norm()
            assert error.abs().max() < 20 * ERROR[wire]


def check_neighbours_keep_their_own_scales(rank):
    scales = torch.tensor([1e-6, 1e6, 1e-6, 1e6, 1e-6]).repeat_interleave(torch.tensor(LENGTHS))
    for error_feedback in (False, True):
        model = compressed("int8", error_feedback=error_feedback)
        for _ in range(3):
            average = gradient(model, gaussian(rank) * scales) / scales
            assert (average - average_of([0, 1])).abs().max() < 0.05


def check_an_overflow_is_skipped_and_forgotten(rank):
    model, scaler = compressed("e4m3"), torch.amp.GradScaler("cpu", init_scale=2.0**16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for step in range(6):
        x = gaussian(rank)
        if step in (2, 3) and rank == 1:
            x *= 1e20  # Huge but finite in the other buckets.
            x[0 if step == 2 else -1] = torch.inf if step == 2 else torch.nan
        optimizer.zero_grad()
        scaler.scale(model(x)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**14
    assert relative_error(torch.cat(list(model.parameters())), -4 * average_of([0, 1])) < 0.02


def check_sparse_and_unused_parameters(rank):
    module = nn.Embedding(4, 3, sparse=True)
    module.spare = nn.Linear(2, 2)
    model = compressed("e4m3", module, find_unused_parameters=True)
    for _ in range(2):
        model.zero_grad()
        model(torch.tensor([rank, 3])).sum().backward()
        assert_equal(module.weight.grad.to_dense()[:, 0], torch.tensor([0.5, 0.5, 0, 1]))
        assert module.spare.weight.grad is None


def check_misuse(_rank):
    with pytest.raises(ValueError, match="'fp8'; choose from e4m3, e5m2, hif8, int8, hybrid"):
        compressed("fp8")
    with pytest.raises(TypeError, match="needs a DistributedDataParallel, not Probe"):
        compress_ddp(Probe(), "e4m3")
    with pytest.raises(ValueError, match="runs on 'gloo'"):
        compressed("e4m3", process_group=dist.new_group(backend="gloo"))
    with pytest.raises(ValueError, match="call fully_shard on it first"):
        compress_all_gather(Probe(), "e4m3")


def test_ddp():
    def body(rank):
        check_formats_and_dtypes(rank)
        check_the_rebuild_loses_nothing(rank)
        check_an_overflow_is_skipped_and_forgotten(rank)
        check_no_spike_comes_back(rank)
        check_neighbours_keep_their_own_scales(rank)
        check_sparse_and_unused_parameters(rank)
        check_misuse(rank)
        assert isinstance(copy.deepcopy(compressed("e4m3")).module, Probe)
        gradient(kept := compressed("e4m3"), gaussian(rank))
        dist.destroy_process_group()
        assert not [each for each in threading.enumerate() if "cr-gradients" in each.name], kept

    run_job(2, body, env=TCP)


@pytest.mark.parametrize(
    ("hosts", "fatal_step", "options"),
    [("aab", 0, {}), ("aab", 2, {}), ("abc", 2, {"static_graph": True})],
)
def test_ddp_goes_on_after_a_death_in_backward(hosts, fatal_step, options):
    steps = 16

    def body(rank):
        model, gradients, failures = compressed("e4m3", **options), [], 0
        while len(gradients) < fatal_step + steps:
            if (rank, len(gradients)) == (0, fatal_step):
                model.module.parts[0].register_hook(lambda _: die())
            try:
                gradients.append(gradient(model, gaussian(rank)))
            except cr.RankFailure:
                failures += 1
                recover()
        assert (failures, communicator().members) == (1, [1, 2])
        mean = torch.stack(gradients[fatal_step:]).mean(0)
        assert relative_error(mean, average_of([1, 2])) < 2 * ERROR["e4m3"] / steps
        return mean.tolist()

    with layout(hosts):
        _, first, second = run_elastic(3, body, may_die=[0])
    assert first == second


def test_ctrl_c_in_backward_breaks_the_group():
    interrupted = FORK.Event()

    def body(rank):
        model = compressed("e4m3")
        for _ in range(2):
            gradient(model, gaussian(rank))
        if rank == 0:
            interrupt_once_asleep()
        else:
            assert interrupted.wait(30)
        with pytest.raises([KeyboardInterrupt, cr.Error][rank]):
            gradient(model, gaussian(rank))
        interrupted.set()
        recover()
        assert relative_error(gradient(model, gaussian(rank)), average_of([0, 1])) < 0.04

    run_job(2, body, timeout=30)


class Sharded(nn.Module):
    """Gives away the weights that it has gathered. Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(gaussian(9))

    def forward(self, x):
        return (self.weight * x).sum(), self.weight.detach().clone()


class Unequal(nn.Module):
    """Weights, and so gradients, of very different sizes. One has no gradient."""

    SCALES = (1e-6, 1e6, 1e6, 1e-6)

    def __init__(self):
        super().__init__()
        lengths = (1000, 50, 7, 400)
        pairs = zip(lengths, self.SCALES, strict=True)
        self.parts = nn.ParameterList(gaussian(length)[:length] * scale for length, scale in pairs)

    def forward(self):
        used = (part for index, part in enumerate(self.parts) if index != 1)
        loss = sum(part.square().sum() / 2 for part in used)
        return loss, [part.detach().clone() for part in self.parts]


def check_fsdp2_keeps_neighbours_apart(prefetch):
    model = nn.Sequential(fully_shard(Unequal(), mesh=init_device_mesh("cpu", (3,))))
    compress_all_gather(model, "int8")
    compress_reduce_scatter(model, "int8")
    if prefetch:
        model[0].unshard(async_op=True).wait()
    loss, gathered = model[0]()
    loss.backward()
    for index, (exact, scale) in enumerate(zip(Unequal().parts, Unequal.SCALES, strict=True)):
        assert (gathered[index] - exact).abs().max() < 0.02 * scale
        if index != 1:
            assert (model[0].parts[index].grad.full_tensor() - exact).abs().max() < 0.04 * scale


def test_fsdp2():
    def errors(rank, all_gather, reduce_scatter, divisor=None, prefetch=False, **options):
        mesh = init_device_mesh("cpu", (3,))
        model = nn.Sequential(fully_shard(Sharded(), mesh=mesh, **options))
        fully_shard(model, mesh=mesh, **options)
        if all_gather:
            compress_all_gather(model, all_gather)
        if reduce_scatter:
            compress_reduce_scatter(model, reduce_scatter)
        if divisor:
            model[0].set_gradient_divide_factor(divisor)
        if prefetch:
            model[0].unshard(async_op=True).wait()
        loss, gathered = model(gaussian(rank))
        loss.backward()
        assert_equal(model[0].weight.full_tensor(), gaussian(9))
        exact = average_of(range(3)) * 3 / (divisor or 3)
        reduced = model[0].weight.grad.full_tensor()
        return relative_error(gathered, gaussian(9).double()), relative_error(reduced, exact)

    def rounded(weights, gradients):
        # A rank's own third of the sum is not rounded.
        expected = (ERROR.get(weights, 0), ERROR.get(gradients, 0) * (2 / 3) ** 0.5)
        return pytest.approx(expected, rel=0.15, abs=1e-6)

    def body(rank):
        assert errors(rank, "hybrid", "hybrid") == rounded("e4m3", "e5m2")
        assert errors(rank, "int8", None, prefetch=True) == rounded("int8", None)
        assert errors(rank, None, "hif8", divisor=5) == rounded(None, "hif8")
        bfloat16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        assert errors(rank, "e5m2", "e4m3", mp_policy=bfloat16) == rounded("e5m2", "e4m3")
        for prefetch in (False, True):
            check_fsdp2_keeps_neighbours_apart(prefetch)

    run_job(3, body, env=TCP)
