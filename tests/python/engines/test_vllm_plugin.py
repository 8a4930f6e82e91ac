"""The part of the vLLM plugin that needs no vLLM. tests/engines has the rest."""

from importlib import metadata

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import closeranks as cr
from closeranks.vllm._collectives import Collectives
from ranks import run_joined

SIZES = [3, 0, 2]


def values(rank, *shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape) + 100 * rank


def every_call(group, x, own):
    return (
        group.all_reduce(x * 2) + 1,
        group.all_gather(x),
        group.all_gather(x, 0),
        group.reduce_scatter(x),
        group.reduce_scatterv(x, 0, SIZES),
        *group.all_gatherv([own, own.long()], 0, SIZES),
        group.all_gatherv(x.t(), 1),
    )


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_each_call_gives_the_values_of_one_process(backend):
    def body(comm):
        group, rank = Collectives(comm, "tp:0"), comm.rank
        run = every_call
        if backend:
            run = torch.compile(every_call, backend=backend, fullgraph=True, dynamic=True)
        inputs = [values(each, 5, 6) for each in range(3)]
        owns = [values(each, SIZES[each], 6) for each in range(3)]
        total = sum(inputs)
        expected = (
            total * 2 + 1,
            torch.cat(inputs, -1),
            torch.cat(inputs, 0),
            total.chunk(3, -1)[rank],
            total.split(SIZES)[rank],
            torch.cat(owns),
            torch.cat(owns).long(),
            torch.cat(inputs).t(),
        )
        with torch.inference_mode():
            results, code = run_and_get_code(run, group, values(rank, 5, 6), owns[rank])
        assert ("all_reduce_.default.kernel(" in "".join(code)) == (backend == "inductor")
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        assert all(each.is_contiguous() for each in results)

    run_joined(3, body, timeout=200, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})


def test_sizes_that_do_not_fit_raise_on_all_ranks():
    def body(comm):
        group = Collectives(comm, "dp:0")
        with pytest.raises(ValueError if comm.rank else cr.Mismatch):
            group.reduce_scatterv(values(0, 4), 0, [4] if comm.rank else [2, 2])
        with pytest.raises(ValueError):
            group.reduce_scatter(values(0, 5))
        return group.all_reduce(torch.tensor(comm.rank + 1)).item()

    assert run_joined(2, body) == [3, 3]


@pytest.mark.parametrize("allowed", [None, "", "closeranks_of_another"])
@pytest.mark.parametrize("group", ["vllm.platform_plugins", "vllm.general_plugins"])
def test_the_plugin_does_nothing_unless_it_is_named(group, allowed, monkeypatch):
    (entry,) = metadata.entry_points(group=group, name="closeranks")
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if allowed is not None:
        monkeypatch.setenv("VLLM_PLUGINS", allowed)
    assert entry.load()() is None
    monkeypatch.setenv("VLLM_PLUGINS", "other,closeranks")
    with pytest.raises(ModuleNotFoundError, match="vllm"):
        entry.load()()
