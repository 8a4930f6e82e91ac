"""Snapshot: re-sharding after losses, against one process, and what it refuses."""

import contextlib
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import closeranks as cr
from closeranks.torch import Snapshot, SnapshotLost, communicator, recover
from closeranks.torch._snapshot import loading
from closeranks.torch._snapshot.copies import choose_routes
from clusters import layout
from growing import run_growing
from ranks import run_joined
from torch_jobs import assert_equal, die, run_elastic, run_job

BATCH = 60


def make_model():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(7, 12), torch.nn.Tanh(), torch.nn.Linear(12, 11)]
    return torch.nn.Sequential(*layers, torch.nn.Linear(11, 2)).double()


def make_state(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}


def shard(kind="fsdp"):
    model, size = make_model(), dist.get_world_size()
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (size,))
    elif kind == "hsdp":
        mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicate", "shard"))
    else:
        grid = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = grid["dp"]
    return make_state(fully_shard(model, mesh=mesh))


def take_steps(state, count, ranks_per_batch=1):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for _ in range(count):
        generator = torch.Generator().manual_seed(state["step"])
        x = torch.randn(BATCH, 7, generator=generator).double()
        x = x[rank // ranks_per_batch :: size // ranks_per_batch]
        (state["model"](x) - x[:, :2].sin()).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["schedule"].step()
        state["step"] += 1


def weights_after(steps):
    take_steps(state := make_state(make_model()), steps)
    return [each.detach() for each in state["model"].parameters()]


def assert_weights(state, expected):
    found = [each.full_tensor().detach() for each in state["model"].parameters()]
    assert_close(found, expected, rtol=0, atol=1e-12)


def lose(*members):
    """They die together, once all have come here."""
    comm = communicator()
    with contextlib.suppress(cr.RankFailure):
        comm.barrier()
    if comm.members[comm.rank] in members:
        die()
    while set(members) & set(communicator().members):
        with pytest.raises(cr.RankFailure):
            dist.barrier()
        recover()


def train_through(size, losses, copies=1, kinds=("fsdp", "fsdp"), save_between=True):
    expected = weights_after(2 + len(losses) * 2 if save_between else 4)
    per_batch = [2 if kind == "tp" else 1 for kind in kinds]

    def body(rank):
        snapshot, state = Snapshot(copies), shard(kinds[0])
        assert not snapshot.load(state)
        take_steps(state, 2, per_batch[0])
        snapshot.save(state)
        for members in losses:
            lose(*members)
            state = shard(kinds[1])
            assert snapshot.load(state)
            take_steps(state, 2, per_batch[1])
            if save_between:
                snapshot.save(state)
        assert_weights(state, expected)

    run_elastic(size, body, may_die=[each for members in losses for each in members], timeout=120)


def test_five_ranks_shrink_to_three_with_uneven_and_empty_shards():
    train_through(5, [[0], [3]])


def test_two_die_at_once_with_two_copies():
    train_through(5, [[1, 2]], copies=2)


def test_a_second_rank_dies_before_the_next_save():
    # Member 2 held the only other copy of member 1's shards.
    train_through(5, [[1], [2]], save_between=False)


@pytest.mark.parametrize("kinds", [("hsdp", "tp"), ("tp", "hsdp")])
def test_a_mesh_of_two_dimensions(kinds):
    train_through(6, [[1, 4]], kinds=kinds)


@pytest.mark.parametrize("hosts", ["aabbb", "ababb"])
def test_a_whole_host_is_lost(hosts):
    with layout(hosts):
        train_through(5, [[rank for rank, host in enumerate(hosts) if host == "a"]])


@pytest.mark.parametrize("hosts", ["a", "aaaa", "aabb", "abbb", "aabbcc", "abcabcab"])
@pytest.mark.parametrize("copies", [0, 1, 2, 9])
def test_copies_go_to_other_hosts(hosts, copies):
    ranks = range(len(hosts))
    routes = choose_routes([[rank] for rank in ranks], [900 + x for x in ranks], hosts, copies)
    for part in ranks:
        holders = [part, *(route.receiver for route in routes if route.part == part)]
        assert len(holders) == len(set(holders)) == min(1 + copies, len(hosts))
        assert len({hosts[rank] for rank in holders}) == min(1 + copies, len(set(hosts)))
    if hosts in ("aaaa", "aabb") and copies == 1:
        assert sorted(route.receiver for route in routes) == list(ranks)


def test_a_shard_without_a_holder_is_named_and_nothing_changes():
    untouched = weights_after(0)

    def body(rank):
        snapshot, state = Snapshot(), shard()
        take_steps(state, 1)
        snapshot.save(state)
        lose(1, 2)
        state = shard()
        with pytest.raises(SnapshotLost, match=r"members \[1\] saved of 'model\.0\.w") as caught:
            snapshot.load(state)
        assert caught.value.members == [1] and not isinstance(caught.value, cr.Error)
        assert_weights(state, untouched)
        assert (state["step"], state["optimizer"].state) == (0, {})
        snapshot.save(state)
        assert snapshot.load(state)

    run_elastic(4, body, may_die=[1, 2])


@pytest.mark.parametrize("elastic", ["1", "0"])
@pytest.mark.parametrize("calls_before_death", range(0, 12, 2))
def test_a_save_takes_effect_on_all_survivors_or_on_none(calls_before_death, elastic):
    def state_at(step):
        whole = torch.arange(90_000.0) + step
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        return {"x": distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None), "step": step}

    def body(rank):
        snapshot = Snapshot()
        for step in (1, 2):
            snapshot.save(state_at(step))
        if rank == 1:
            die_after_calls(calls_before_death)
        saved = 2
        with pytest.raises(cr.RankFailure):
            snapshot.save(state_at(3))
            saved = 3
            if rank == 1:
                die()
            dist.barrier()
        recover()
        state = state_at(0)
        assert snapshot.load(state)
        assert_equal(state["x"].full_tensor(), torch.arange(90_000.0) + state["step"])
        return saved, state["step"]

    first, _, last = run_elastic(3, body, may_die=[1], env={"CLOSERANKS_ELASTIC": elastic})
    assert first[1] == last[1] == min(first[0], last[0])
    assert elastic == "0" or first == last


def die_after_calls(count):
    def after_call(call):
        def method(*arguments, **options):
            nonlocal count
            result = call(*arguments, **options)
            if (count := count - 1) < 0:
                die()
            return result

        return method

    for name in ("barrier", "agree", "all_reduce", "all_to_all", "send", "recv"):
        setattr(cr.Communicator, name, after_call(getattr(cr.Communicator, name)))


def test_it_takes_what_a_checkpoint_takes(monkeypatch):
    monkeypatch.setattr(loading, "_BYTES_PER_ROUND", 256)
    whole = torch.arange(7.0 * 5 * 3).view(7, 5, 3)
    dtypes = (torch.bfloat16, torch.int8, torch.bool, torch.complex64)

    def state_of(rank, factor, placements):
        mesh = init_device_mesh("cpu", (3,))
        return {
            "sharded": [distribute_tensor(whole * factor, mesh, [each]) for each in placements],
            "typed": {str(dtype): (whole * factor).to(dtype).permute(2, 0, 1) for dtype in dtypes},
            "scalar": torch.tensor(2.5 * factor),
            "empty": torch.empty(0, 3),
            "own": {rank: f"rank {rank}" * factor},
            "plain": [None, {"a": (factor, b"\0")}, [factor] * factor],
        }

    def body(rank):
        snapshot = Snapshot()
        with torch.inference_mode():
            snapshot.save({"early": 1})
        snapshot.save(state_of(rank, 3, [Shard(0), Shard(2), Replicate()]))
        state = state_of(rank, 0, after := [Shard(1), Replicate(), Shard(0)])
        state["scalar"] = torch.empty((), device="meta")
        assert snapshot.load(state)
        expected = state_of(rank, 3, after)
        for key in ("own", "plain"):
            assert state.pop(key) == expected.pop(key)
        for each in (state, expected):
            each["sharded"] = [tensor.to_local() for tensor in each["sharded"]]
        assert_equal(state, expected)

    run_job(3, body)


def test_the_dicts_of_get_state_dict_and_a_partial_load():
    expected = weights_after(4)

    def body(rank):
        def as_dicts(state):
            dicts = get_state_dict(state["model"], state["optimizer"])
            return {"model": dicts[0], "optimizer": dicts[1], "schedule": state["schedule"]}

        snapshot, state = Snapshot(), shard()
        take_steps(state, 2)
        snapshot.save(as_dicts(state) | {"step": 2})
        lose(0)
        position = {"step": None}
        assert snapshot.load(position)
        lose(1)
        state = shard() | position
        loaded = as_dicts(state)
        assert snapshot.load(loaded)
        set_state_dict(
            state["model"],
            state["optimizer"],
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
        )
        take_steps(state, 2)
        assert_weights(state, expected)

    run_elastic(4, body, may_die=[0, 1])


def test_nested_owners_are_filled_in_place_and_lists_may_grow():
    expected = weights_after(3)

    def body(rank):
        def nest(state, log, pair):
            owners = {"models": {"main": state["model"]}, "rest": [state["optimizer"]]}
            return owners | {"log": log, "pair": pair, "schedule": state["schedule"]}

        snapshot, state = Snapshot(), shard()
        take_steps(state, 2)
        log = [{"loss": 0.5}, {"loss": 0.25}]
        snapshot.save(nest(state, log, (torch.arange(3), torch.arange(2))))
        state, pair = shard() | {"step": 2}, (torch.zeros(3), torch.zeros(2))
        loaded = nest(state, [], pair)
        assert snapshot.load(loaded) and loaded["log"] == log
        assert_equal(pair, (torch.arange(3.0), torch.arange(2.0)))
        take_steps(state, 1)
        assert_weights(state, expected)

    run_job(2, body)


def test_a_load_takes_back_later_steps():
    expected = weights_after(1)

    def body(rank):
        snapshot, state = Snapshot(), shard()
        snapshot.save(state)
        take_steps(state, 2)
        assert snapshot.load(state)
        take_steps(state, 1)
        assert_weights(state, expected)

    run_job(2, body)


def test_bad_states_are_refused_and_the_last_save_stays():
    def body(rank):
        snapshot, state = Snapshot(), shard()
        take_steps(state, 1)
        snapshot.save(state | {"raw": state["optimizer"].state_dict()})
        mesh, fresh = init_device_mesh("cpu", (2,)), shard()
        with torch.device("meta"):
            on_meta = make_model()
        for call, bad, error, cause in [
            (snapshot.save, state["model"], TypeError, "must be a dict"),
            (snapshot.save, {"x": torch.ones(1 + rank)}, ValueError, "a key for each rank"),
            (snapshot.save, {"a.b": 1, "a": {"b": 2}}, ValueError, "two entries"),
            (snapshot.save, {"x": torch.ones(3).to_sparse()}, TypeError, "sparse"),
            (snapshot.save, {rank: lambda: 0}, TypeError, "cannot save"),
            (
                snapshot.save,
                {rank: functools.partial(print, state["model"][0].bias)},
                TypeError,
                "one rank's shard",
            ),
            (
                snapshot.save,
                {"x": DTensor.from_local(torch.ones(2), mesh, [Partial()])},
                ValueError,
                "artial",
            ),
            (snapshot.save, {"x": (torch.ones(1), 2)}, TypeError, "in a tuple"),
            (snapshot.load, {"model": {"0.bias": None}}, ValueError, "saved as a tensor"),
            (snapshot.load, {"model": {}}, ValueError, "no place for 'model.0.bias'"),
            (snapshot.load, {"absent": 0}, ValueError, "no 'absent'"),
            (snapshot.load, {"step": torch.ones(1)}, ValueError, "plain value"),
            (snapshot.load, {"model": {"0.bias": torch.ones(3)}}, ValueError, "Size mismatch"),
            (snapshot.load, {"model": on_meta}, ValueError, "to_empty"),
            (
                snapshot.load,
                {"raw": fresh["optimizer"].state_dict()},
                ValueError,
                "optimizer itself",
            ),
            (snapshot.load, {"optimizer": fresh["optimizer"]}, ValueError, "no parameter .0."),
        ]:
            with pytest.raises(error, match=cause):
                call(bad)
        with pytest.raises(cr.Error if rank else TypeError, match="must be a dict"):
            snapshot.save({} if rank else None)
        with pytest.raises(cr.Mismatch, match=r"Snapshot\.load"):
            (snapshot.load if rank else snapshot.save)({})
        with pytest.raises(cr.Mismatch, match="copies=1"):
            Snapshot(rank).save({})
        assert snapshot.load(fresh) and fresh["step"] == 1

    run_job(2, body)
    with pytest.raises(ValueError, match="copies is -1"):
        Snapshot(-1)


def test_on_a_communicator_of_its_own():
    def body(comm):
        snapshot = Snapshot(copies=5)
        snapshot.save({f"x{comm.rank}": torch.arange(9) * comm.rank}, comm)
        state = {"x2": torch.zeros(9)}
        assert snapshot.load(state, comm)
        assert_equal(state["x2"], torch.arange(9.0) * 2)

    run_joined(3, body)


def test_newcomers_that_are_left_alone_do_not_start_afresh():
    def founder(comm):
        Snapshot().save({"step": 7}, comm)
        comm.grow(count=1).barrier()
        os._exit(0)

    def newcomer(_):
        comm = cr.init()
        comm.barrier()
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        with pytest.raises(SnapshotLost, match="only newcomers"):
            Snapshot().load({"step": 0}, comm.shrink())

    run_growing(1, 1, founder, newcomer, may_die=[0])


def test_tied_tensors_are_kept_once_and_only_while_they_are_tied():
    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        whole = torch.arange(4096.0).reshape(64, 64)
        sharded = distribute_tensor(whole, mesh, [Shard(0)])
        own = whole + rank
        views = {"same": own.detach(), "turned": own.t(), "later": own[1:], "earlier": own[:-1]}
        state = {"a": sharded, "b": sharded.detach(), f"of{rank}": {"own": own, **views}}
        state |= {"replicated": whole, "again": whole} | ({"only here": whole} if rank else {})
        snapshot = Snapshot()

        def round_trip():
            snapshot.save(state)
            loaded = tree_map(torch.zeros_like, state)
            snapshot.load(loaded)
            for found, expected in zip(*map(tree_leaves, (loaded, state)), strict=True):
                assert torch.equal(found, expected)
            return sum(snapshot._current.layout.sizes)

        tied = round_trip()
        state["b"] = -sharded
        state[f"of{rank}"]["same"] = -own
        state["again"] = -whole
        assert round_trip() - tied == 4 * whole.nbytes

    run_job(2, body)
