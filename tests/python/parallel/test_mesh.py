"""A mesh's communicators, on real ranks."""

import os
import signal

import numpy as np
import pytest

import closeranks as cr
from closeranks.sharding import group_name
from clusters import layout
from ranks import FORK, run_joined, run_ranks

AXES = ["tp", "cp", "dp", "pp", "etp", "ep", "edp", "dp-tp", "tp-pp", "etp-ep", "tp-cp-dp-pp"]


def present_in(group):
    """The ids of those who really answer in the group."""
    return group.all_gather(np.array([group.members[group.rank]])).tolist()


def check_groups(mesh, comm):
    for axes in AXES:
        (own,) = (group for group in mesh.groups(axes) if comm.rank in group)
        assert present_in(mesh[axes]) == [comm.members[rank] for rank in own], axes


def test_groups_work_and_have_names_of_their_own():
    def body(comm):
        mesh = cr.Mesh(comm, tp=2, pp=2, ep=4, etp=1)
        check_groups(mesh, comm)
        assert mesh.groups("ep") == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert mesh["ep"] is mesh["tp-dp"] is mesh["dp-tp"] is mesh["etp-ep"]
        assert mesh["cp"] is mesh["etp"] is mesh["edp"]
        assert repr(mesh).endswith("of 8: tp=2 cp=1 dp=2 pp=2; etp=1 ep=4 edp=1 pp=2>")
        return {(group_name(mesh[axes]), tuple(mesh[axes].members)) for axes in AXES}

    named = set().union(*run_joined(8, body))
    assert len(named) == len({name for name, _ in named}) == len({group for _, group in named})


def test_groups_span_hosts_and_follow_the_communicators_order():
    def body(world):
        comm = world.split(0, key=-world.rank)
        mesh = cr.Mesh(comm, tp=2, order="dp-tp")
        check_groups(mesh, comm)
        return present_in(mesh["tp"])

    with layout("aabb"):
        assert run_joined(4, body) == [[2, 0], [3, 1], [2, 0], [3, 1]]


def test_some_ranks_may_ask_for_an_axis_while_the_others_are_busy():
    def body(comm):
        mesh = cr.Mesh(comm, tp=2, pp=2)
        if comm.rank == 0:
            assert mesh["dp-pp"].size == 2
            for axes in ("tp-ep", "xp", "", "tp-tp"):
                with pytest.raises(ValueError, match=f"'{axes}'"):
                    mesh[axes]
            with pytest.raises(TypeError, match="must be a string"):
                mesh["dp", "tp"]
        found = present_in(mesh["tp-dp"]) if comm.rank >= 2 else None
        comm.barrier()
        return found

    assert run_joined(4, body) == [None, None, [2, 3], [2, 3]]


def test_ranks_that_disagree_are_told_so_and_can_try_again():
    def body(comm):
        odd = comm.rank == 1
        with pytest.raises(cr.Mismatch, match="ep: ranks 0, 2 passed 1; rank 1 passed 3"):
            cr.Mesh(comm, ep=3 if odd else 1)
        with pytest.raises(cr.Mismatch, match="order: rank 1 passed dp; ranks 0, 2 passed tp-dp"):
            cr.Mesh(comm, order="dp" if odd else "tp-dp")
        with pytest.raises(ValueError, match="3 / 2"):
            cr.Mesh(comm, tp=2)
        for bad, kind in [
            ({"tp": 2}, ValueError),
            ({"tp": 1.0}, TypeError),
            ({"dp": 3}, TypeError),
        ]:
            with pytest.raises(kind if odd else cr.Mismatch, match=next(iter(bad))) as raised:
                cr.Mesh(comm, **(bad if odd else {}))
            assert odd or list(raised.value.members) == [1]
        with pytest.raises(cr.Mismatch):
            comm.barrier() if odd else cr.Mesh(comm)
        assert cr.sharding.tensor_parallel_group() is None
        check_groups(cr.Mesh(comm, tp=3), comm)

    run_joined(3, body)


def test_closing_a_mesh_leaves_the_communicator_open():
    def body(comm):
        with cr.Mesh(comm, tp=2) as mesh:
            assert present_in(mesh["tp"]) == [0, 1]
        with pytest.raises(cr.Error, match="closed"):
            mesh["tp"].barrier()
        assert cr.sharding.tensor_parallel_group() is None
        return present_in(comm)

    assert run_joined(2, body) == [[0, 1]] * 2


def test_a_mesh_is_rebuilt_after_a_death_and_again_after_a_newcomer():
    def body(rank):
        os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
        if rank == 4:
            os.environ["CLOSERANKS_JOIN"] = "1"
            comm = cr.init(timeout=30)
            mesh = cr.Mesh(comm, tp=2, order="dp-tp")
        else:
            comm = cr.init(timeout=30, elastic=True)
            first = cr.Mesh(comm, tp=2, order="dp-tp")
            names = [group_name(comm)]
            formed.wait()  # The interruption would end a Mesh() that is still going.
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(cr.RankFailure):
                while True:  # Ranks 0 and 2 learn of it only by the interruption.
                    first["tp"].barrier()
            comm.interrupt()
            comm = comm.shrink()
            with pytest.raises(ValueError, match="3 / 2"):
                first.rebuild(comm)
            mesh = first.rebuild(comm, tp=3)
            assert present_in(mesh["etp"]) == [0, 2, 3]
            assert mesh["tp"].elastic
            names.append(group_name(comm))
            held = mesh["tp"]
            comm = comm.grow(1)
            for group in (held, mesh["dp"]):
                with pytest.raises(cr.Error, match="replaced the communicator of this Mesh"):
                    group.all_reduce(np.ones(1))
            old, mesh = mesh, mesh.rebuild(comm, tp=2)
            with pytest.raises(cr.Error, match="closed"):
                old["tp"].barrier()
            assert len({*names, group_name(comm)}) == 3
        check_groups(mesh, comm)
        return group_name(comm), present_in(mesh["tp"])

    formed = FORK.Barrier(4)
    results = run_ranks(5, body, may_die=[1])
    del results[1]
    assert [group for _, group in results] == [[0, 3], [2, 4], [0, 3], [2, 4]]
    assert len({name for name, _ in results}) == 1
