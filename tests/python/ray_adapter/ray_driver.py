"""The driver behind test_ray.py. It runs the check that each line of its input names."""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

import closeranks as cr
from fake_hosts import FakeHost


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, factor=1):
        self.factor = factor

    def total(self, name="default"):
        comm = cr.ray.communicator(name)
        total = comm.all_reduce(np.full(300_000, self.factor * (comm.rank + 1)))
        return comm.rank, comm.node, comm.local_rank, *set(total.tolist())

    def run(self, function):
        return function()


@ray.remote(num_cpus=0)
class AsyncWorker:
    async def total(self):
        return int(cr.ray.communicator().all_reduce(np.array(1)))


def start_on(node, kind=Worker, **options):
    return kind.options(resources={node: 0.01}, **options).remote()


def totals(actors, *arguments):
    return ray.get([actor.total.remote(*arguments) for actor in actors], timeout=30)


def check_actors_on_two_nodes():
    cr.ray.join(actors)
    cr.ray.join([actors[3], actors[0]], name="pair")
    assert totals(actors) == [(0, 0, 0, 10), (1, 1, 0, 10), (2, 0, 1, 10), (3, 1, 1, 10)]
    assert totals([actors[3], actors[0]], "pair") == [(0, 0, 0, 3), (1, 1, 0, 3)]
    with pytest.raises(cr.Error, match="no communicator named 'pair'"):
        totals([actors[1]], "pair")


def check_async_actors():
    pair = [start_on(node, AsyncWorker) for node in ("head", "other")]
    cr.ray.join(pair)
    assert totals(pair) == [2, 2]


def check_a_placement_group():
    group = placement_group([{"other": 0.1, "GPU": 1}, {"head": 0.1, "CPU": 1}])
    kind = Worker.options(max_restarts=1, max_task_retries=3, num_cpus=9)
    spawned = cr.ray.spawn(kind, group, kwargs={"factor": 2})
    assert [each._ray_max_task_retries for each in spawned] == [3, 3]
    assert totals(spawned) == [(0, 0, 0, 6), (1, 1, 0, 6)]
    assert [len(ray.get(each.run.remote(lambda: ray.get_gpu_ids()))) for each in spawned] == [1, 0]
    assert ray.get(spawned[0].run.remote(cr.ray.count_nodes)) == 2
    remove_placement_group(group)


def check_only_actors_with_an_accelerator_are_bootstrapped():
    host = FakeHost(Path("gpus").resolve())
    host.add_nvidia(0)
    host.add_nvidia(1)
    root = str(host.root)

    def move_in():
        cr._bootstrap.ROOT = root
        os.environ["CLOSERANKS_INTERFACE"] = "eth0"

    def read():
        return [os.environ.get(name) for name in ("NCCL_SOCKET_IFNAME", "LOCAL_RANK")]

    pair = [start_on("other"), start_on("other", num_gpus=1)]
    ray.get([each.run.remote(move_in) for each in pair], timeout=30)
    cr.ray.join(pair)
    assert ray.get([each.run.remote(read) for each in pair]) == [[None, None], ["=eth0", None]]


def check_nodes_without_an_accelerator_do_not_count():
    assert len(ray.nodes()) == 2
    assert cr.ray.count_nodes() == ray.get(actors[0].run.remote(cr.ray.count_nodes)) == 1
    assert [cr.ray.count_nodes(name) for name in ("TPU", "gpu", "head")] == [0, 1, 1]


def assert_free_to_join_again(pair):
    cr.ray.join(pair, timeout=20)
    assert [total[-1] for total in totals(pair)] == [3, 3]


def kill_once_joining(pid):
    while "cr-control" not in subprocess.getoutput(f"cat /proc/{pid}/task/*/comm"):
        time.sleep(0.05)
    os.kill(pid, signal.SIGKILL)


def check_an_actor_that_dies_while_joining():
    victim = start_on("other", max_restarts=1, max_task_retries=1)
    pid = ray.get(victim.run.remote(os.getpid))
    never_scheduled = start_on("nowhere")
    threading.Thread(target=kill_once_joining, args=[pid]).start()
    with pytest.raises(cr.RankFailure, match="rank 1 died") as caught:
        cr.ray.join([actors[0], victim, actors[1], never_scheduled], timeout=3600)
    assert caught.value.members == [1]
    assert_free_to_join_again(actors[:2])


def check_a_busy_actor_is_named():
    actors[1].run.remote(lambda: time.sleep(4))
    with pytest.raises(cr.Timeout, match="rank 1") as caught:
        cr.ray.join(actors[:3], timeout=2)
    assert caught.value.members == [1]
    assert_free_to_join_again(actors[:2])


def check_a_group_that_never_fits_is_named():
    group = placement_group([{"nowhere": 1}] * 2)
    with pytest.raises(cr.Timeout, match=r"ranks 0, 1: .*unscheduled") as caught:
        cr.ray.spawn(Worker, group, timeout=0.1)
    assert caught.value.members == [0, 1]
    remove_placement_group(group)


def check_an_error_in_one_actor():
    actors[1].run.remote(lambda: os.environ.update(CLOSERANKS_INTERFACE="ib0"))
    with pytest.raises(cr.Error, match="rank 1: CLOSERANKS_INTERFACE is 'ib0'") as caught:
        cr.ray.join(actors, timeout=3600)
    assert caught.value.members == [1]
    actors[1].run.remote(lambda: os.environ.pop("CLOSERANKS_INTERFACE"))
    assert_free_to_join_again(actors[:2])


def admit_one():
    """In an actor. Returns the members once it has shrunk and grown."""
    cr.ray.communicator().shrink().grow(1, timeout=25)
    return cr.ray.communicator().members


def check_restarted_and_new_actors_rejoin():
    def run(actor, function):
        return actor.run.options(max_task_retries=-1).remote(function)

    def replace(victim, survivors, rejoin):
        os.kill(ray.get(run(victim, os.getpid)), signal.SIGKILL)
        calls = [run(victim, lambda: rejoin().members), *(run(s, admit_one) for s in survivors)]
        return ray.get(calls, timeout=28)

    first, second = start_on("head", max_restarts=1), start_on("other")
    extra = start_on("head")
    cr.ray.join([first, second], elastic=True)
    # Rank 0 starts the join mailbox here, which therefore dies with it.
    ray.get([run(each, lambda: cr.ray.communicator().grow().size) for each in (first, second)])
    assert replace(first, [second], lambda: cr.ray.rejoin(timeout=25)) == [[1, 2]] * 2
    assert [total[-1] for total in totals([second, first])] == [3, 3]

    ray.kill(second)
    calls = [run(extra, lambda: cr.ray.rejoin(second, timeout=25).members), run(first, admit_one)]
    assert ray.get(calls, timeout=28) == [[2, 3]] * 2
    assert ray.get(run(extra, lambda: cr.ray.communicator().elastic))
    assert [total[-1] for total in totals([first, extra])] == [3, 3]


def check_a_snapshot_fills_a_restarted_actor():
    def save():
        import torch

        comm = cr.ray.communicator()
        cr.kept = cr.torch.Snapshot()
        cr.kept.save({f"x{comm.rank}": torch.arange(5000) * (2 + comm.rank)}, comm)

    def load(join):
        import torch

        snapshot, state = getattr(cr, "kept", cr.torch.Snapshot()), {"x0": torch.zeros(5000)}
        join()
        assert snapshot.load(state, cr.ray.communicator())
        return state["x0"].tolist()

    victim, survivor = start_on("head", max_restarts=1), start_on("other")
    cr.ray.join([victim, survivor], elastic=True)
    ray.get([each.run.remote(save) for each in (victim, survivor)], timeout=28)
    os.kill(ray.get(victim.run.remote(os.getpid)), signal.SIGKILL)
    rejoining = victim.run.options(max_task_retries=-1).remote(lambda: load(cr.ray.rejoin))
    loaded = ray.get([rejoining, survivor.run.remote(lambda: load(admit_one))], timeout=28)
    assert loaded == [list(range(0, 10_000, 2))] * 2


def check_bad_arguments():
    for wrong, error in [([], ValueError), (actors[:1] * 2, ValueError), ([Worker], TypeError)]:
        with pytest.raises(error, match="actors must"):
            cr.ray.join(wrong)
    with pytest.raises(ValueError, match="timeout"):
        cr.ray.join(actors, timeout=0)
    with pytest.raises(cr.Error, match="only an actor"):
        cr.ray.rejoin()
    with pytest.raises(TypeError, match="founder must"):
        cr.ray.rejoin(Worker)


if __name__ == "__main__":
    ray.init(sys.argv[1], _node_ip_address=sys.argv[2])
    actors = [start_on(node) for node in ("head", "other", "head", "other")]
    for name in map(str.strip, sys.stdin):
        try:
            globals()[name]()
            print(name, "passed")
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
        print(name, "ended")
