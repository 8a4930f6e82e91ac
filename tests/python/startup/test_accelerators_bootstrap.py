"""What each rank's environment becomes, on made-up hosts."""

import json
import mmap
import os
import warnings

import pytest

import closeranks as cr
from closeranks import _bootstrap, _native
from fake_hosts import host_fixture  # noqa: F401
from launching import Launcher

V4_8 = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}
TWO_HOSTS = {"TPU_WORKER_HOSTNAMES": "A,B", "TPU_WORKER_ID": "1"}
V4_16 = V4_8 | TWO_HOSTS | {"TPU_HOST_BOUNDS": "1,1,2"}
FOUR_HOSTS = {"TPU_WORKER_HOSTNAMES": "A,B,C,D", "TPU_WORKER_ID": "2"}
FIRST_OF_TWO = {
    "TPU_PROCESS_BOUNDS": "2,1,1",
    "TPU_PROCESS_ADDRESSES": "localhost:1,localhost:2",
    "TPU_PROCESS_PORT": "1",
    "CLOUD_TPU_TASK_ID": "0",
}
pytestmark = pytest.mark.filterwarnings("error")


def use_tpus(host, generation="v4", count=4, **variables):
    host.add_tpus(generation, count)
    os.environ.update(TPU_LIBRARY_PATH=host.libtpu, **variables)


def topology(variables):
    prefixes = ("TPU_PROCESS", "TPU_CHIPS_PER_PROCESS", "TPU_VISIBLE", "CLOUD_TPU", "PJRT_LOCAL")
    return {name: value for name, value in variables.items() if name.startswith(prefixes)}


def addresses(*hosts):
    return ",".join(f"{host}:{port}" for host in hosts for port in (8476, 8477, 8478, 8479))


@pytest.mark.parametrize(
    ("given", "rank", "bounds", "task", "port", "hosts"),
    [
        (V4_8 | {"TPU_WORKER_HOSTNAMES": "A"}, 3, "2,2,1", "3", "8479", ["localhost"]),
        ({}, 3, "2,2,1", "3", "8479", ["localhost"]),
        (V4_16, 0, "2,2,2", "4", "8476", ["A", "B"]),
        (TWO_HOSTS | {"TPU_TOPOLOGY": "2x2x2"}, 0, "2,2,2", "4", "8476", ["A", "B"]),
    ],
)
def test_v4_topologies_are_torch_xlas(host, given, rank, bounds, task, port, hosts):
    use_tpus(host, **given)
    before = dict(os.environ)
    planned = cr.bootstrap(rank, 4, apply=False)
    assert os.environ == before
    assert topology(planned) == {
        "PJRT_LOCAL_PROCESS_RANK": str(rank),
        "PJRT_LOCAL_PROCESS_COUNT": "4",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": bounds,
        "CLOUD_TPU_TASK_ID": task,
        "TPU_VISIBLE_CHIPS": str(rank),
        "TPU_PROCESS_PORT": port,
        "TPU_PROCESS_ADDRESSES": addresses(*hosts),
    }
    assert cr.bootstrap(rank, 4) == planned
    assert cr.bootstrap(rank, 4) == {}
    assert os.environ == before | planned


@pytest.mark.parametrize(
    ("generation", "chips", "ranks", "given", "expected"),
    [
        ("v4", 4, 2, {}, ["2,1,1", "1,2,1", "2,3", "1"]),
        ("v6e", 8, 2, {}, ["1,2,1", "2,2,1", "4,5,6,7", "1"]),
        ("v5e", 8, 8, {}, ["2,4,1", "1,1,1", "1", "1"]),
        ("7x", 8, 8, V4_16, ["2,2,2,2", "1,1,1", "1", "9"]),
        ("v3", 4, 4, FOUR_HOSTS, ["4,4,1", "1,1,1", "1", "9"]),
        ("v4", 0, 4, V4_16 | {"CLOSERANKS_ACCELERATOR": "tpu"}, ["2,2,2", "1,1,1", "1", "5"]),
        ("v4", 4, 3, {"TPU_PROCESS_BOUNDS": "1,1,1"}, [None, "1,1,1", "1", None]),
        ("v4", 4, 4, {"TPU_VISIBLE_CHIPS": "1"}, ["2,2,1", "1,1,1", None, "1"]),
        ("v4", 4, 2, {"TPU_VISIBLE_CHIPS": "1"}, [None] * 4),
        ("7x", 8, 4, V4_16, ["2,2,2", "1,1,1", "1", "5"]),
        ("v4", 4, 4, {"TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "1"}, [None] * 4),
    ],
)
def test_other_ways_to_divide_tpus(host, generation, chips, ranks, given, expected):
    use_tpus(host, generation, chips, **given)
    changes = cr.bootstrap(1, ranks)
    names = "TPU_PROCESS_BOUNDS TPU_CHIPS_PER_PROCESS_BOUNDS TPU_VISIBLE_CHIPS CLOUD_TPU_TASK_ID"
    assert [changes.get(name) for name in names.split()] == expected
    assert cr.bootstrap(1, ranks) == {}


@pytest.mark.parametrize("lists_hosts", [False, True])
def test_kubernetes_one_address_for_each_host_becomes_one_for_each_rank(host, lists_hosts):
    # As LeaderWorkerSet's and GKE's webhooks set them.
    per_host = {"TPU_PROCESS_ADDRESSES": "A:8471,B:8471", "TPU_PROCESS_PORT": "8471"}
    use_tpus(host, **V4_16, **per_host)
    if not lists_hosts:
        del os.environ["TPU_WORKER_HOSTNAMES"]
    for origin in (_native.Origin.launcher, _native.Origin.rank):
        plans = [_bootstrap.prepare(origin, rank, 4, 2, apply=False) for rank in range(4)]
        assert [plan["TPU_PROCESS_PORT"] for plan in plans] == ["8476", "8477", "8478", "8479"]
        assert {plan["TPU_PROCESS_ADDRESSES"] for plan in plans} == {addresses("A", "B")}
    assert cr.bootstrap(1, 4) and cr.bootstrap(1, 4) == {}


def test_an_inherited_port_is_not_shared(host):
    use_tpus(host, TPU_PROCESS_PORT="8471")
    ports = [cr.bootstrap(rank, 2, apply=False)["TPU_PROCESS_PORT"] for rank in range(2)]
    assert ports == ["8476", "8477"]


def test_each_rank_gets_one_mig_instance(host):
    host.add_nvidia(0)
    os.environ["CUDA_VISIBLE_DEVICES"] = "MIG-a,MIG-b"
    assert cr.bootstrap(1, 2) == {"CUDA_VISIBLE_DEVICES": "MIG-b", "JAX_LOCAL_DEVICE_IDS": "0"}
    assert cr.bootstrap(1, 2) == {}


def test_the_port_follows_the_users_addresses(host):
    use_tpus(host, TPU_PROCESS_ADDRESSES="localhost:7000,localhost:7005")
    assert cr.bootstrap(1, 2)["TPU_PROCESS_PORT"] == "7005"


@pytest.mark.parametrize(
    ("place", "given", "message"),
    [
        ((0, 5), {}, "4 TPU chips, too few for 5 ranks.*CLOSERANKS_ACCELERATOR=none"),
        ((0, 4), {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,2,1"}, "4 ranks with 2 each.*at most 2"),
        ((0, 3), {}, "3 ranks cannot share this host's 4 TPU chips"),
        ((0, 4), {"TPU_HOST_BOUNDS": "1,1,2"}, "set TPU_WORKER_HOSTNAMES"),
        ((), {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, "set TPU_WORKER_HOSTNAMES"),
        ((), {"RANK": "5", "WORLD_SIZE": "8"}, "does not say which ranks share this host"),
        ((0, 4), TWO_HOSTS, "set TPU_HOST_BOUNDS or TPU_TOPOLOGY"),
        ((0, 4), V4_16 | {"TPU_WORKER_ID": "2"}, "TPU_WORKER_ID is '2'"),
        ((0, 4), V4_16 | FOUR_HOSTS, "are 2,2,2, but 4 host.* 16 processes"),
        ((0, 4), V4_16 | {"TPU_PROCESS_ADDRESSES": "A:1,A:2"}, "TPU_PROCESS_ADDRESSES lists 2"),
        ((1, 4), {"CLOUD_TPU_TASK_ID": "0"}, "CLOUD_TPU_TASK_ID is '0', but must differ"),
        ((0, 4), {"TPU_VISIBLE_CHIPS": "0,1,2,3"}, "gives each of 4 ranks 4 of this host's 4"),
        ((1, 2), {"TPU_VISIBLE_CHIPS": "0"}, "TPU_VISIBLE_CHIPS is '0', but must differ"),
        ((1, 2), FIRST_OF_TWO | {"TPU_VISIBLE_CHIPS": "2,3"}, "TASK_ID is '0', but must differ"),
        ((0, 4), {"TPU_HOST_BOUNDS": "2,0,1"}, "TPU_HOST_BOUNDS is '2,0,1'"),
        ((), {"CLOSERANKS_ACCELERATOR": "gpu"}, "CLOSERANKS_ACCELERATOR is 'gpu'; choose from"),
        ((4, 4), {}, "local_rank is 4, but local_size is 4"),
        ((1,), {}, "give both"),
    ],
)
def test_explains_what_does_not_fit_and_changes_nothing(host, place, given, message):
    use_tpus(host, LOCAL_RANK="1", **given)
    before = dict(os.environ)
    with pytest.raises(ValueError, match=message):
        cr.bootstrap(*place)
    assert os.environ == before


def test_refuses_a_place_that_is_still_text():
    with pytest.raises(TypeError, match="local_size must be an integer, not str"):
        cr.bootstrap(0, "2")


def test_hosts_that_are_left_alone(host, monkeypatch):
    host.add_look_alikes()
    os.environ.update(RANK="unreadable", CLOSERANKS_INTERFACE="lo", ODD="\udcff")
    assert cr.bootstrap() == {}
    use_tpus(host)
    assert cr.bootstrap(0, 4, apply=False)
    for way_out in ("CLOSERANKS_ACCELERATOR=none", "JAX_PLATFORMS=cpu", "PJRT_DEVICE=CPU"):
        with monkeypatch.context() as patch:
            patch.setenv(*way_out.split("="))
            assert cr.bootstrap(0, 9) == {}


@pytest.mark.parametrize(
    "launcher",
    [
        "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2 "
        "OMPI_COMM_WORLD_LOCAL_SIZE=3",
        "PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3",
        "SLURM_PROCID=12 SLURM_STEP_NUM_TASKS=13 SLURM_LOCALID=2 SLURM_NODEID=2 "
        "SLURM_STEP_TASKS_PER_NODE=5(x2),3",
        "RANK=2 WORLD_SIZE=3 LOCAL_WORLD_SIZE=3",
    ],
    ids=["Open MPI", "MPICH", "Slurm", "one host"],
)
def test_the_place_comes_from_any_launcher(host, launcher):
    for minor in range(3):
        host.add_nvidia(minor)
    os.environ.update(word.split("=") for word in launcher.split())
    assert cr.bootstrap() == {"LOCAL_RANK": "2", "JAX_LOCAL_DEVICE_IDS": "2"}
    assert cr.bootstrap() == {}


def test_ranks_share_gpus_unless_the_kind_is_named(host):
    for minor in range(2):
        host.add_nvidia(minor)
    assert cr.bootstrap() == {}  # one rank keeps them all
    os.environ["CLOSERANKS_INTERFACE"] = "127.0.0.1, lo"
    expected = {"JAX_LOCAL_DEVICE_IDS": "1", "NCCL_SOCKET_IFNAME": "=lo"}
    assert cr.bootstrap(3, 5, apply=False) == expected
    os.environ["CLOSERANKS_ACCELERATOR"] = "nvidia"
    with pytest.raises(ValueError, match="5 ranks, but they can see 2"):
        cr.bootstrap(3, 5)
    # As under srun --gpus-per-task=1.
    os.environ.update(CUDA_VISIBLE_DEVICES="1", NCCL_SOCKET_IFNAME="ib")
    assert cr.bootstrap(1, 2) == {"JAX_LOCAL_DEVICE_IDS": "0"}


def test_ascend(host):
    host.add_ascends(4)
    os.environ.update(CLOSERANKS_INTERFACE="lo", ASCEND_RT_VISIBLE_DEVICES="2,3")
    device = {"ASCEND_DEVICE_ID": "1", "LOCAL_RANK": "1"}
    assert cr.bootstrap(1, 2, apply=False) == device | {"HCCL_SOCKET_IFNAME": "=lo"}
    os.environ["HCCL_IF_IP"] = "127.0.0.1"
    assert cr.bootstrap(1, 2) == device
    os.environ["CLOSERANKS_ELASTIC"] = " On"
    assert cr.bootstrap(1, 2) == {"TORCH_HCCL_ASYNC_ERROR_HANDLING": "0"}


def test_a_call_after_libtpu_has_loaded_warns(host):
    use_tpus(host)
    # The loader would map it likewise.
    with open(host.libtpu) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        cr.bootstrap(apply=False)
        with pytest.warns(RuntimeWarning, match="tpu runtime has started.*JAX_PLATFORMS") as caught:
            cr.bootstrap()
        assert caught[0].filename == __file__
        assert cr.bootstrap() == {}


def test_ranks_may_not_all_take_the_same_part_of_a_tpu_host(host):
    use_tpus(host, TPU_CHIPS_PER_HOST_BOUNDS="1,1,1")
    with pytest.raises(ValueError, match="all ranks would take the same"):
        cr.bootstrap(1, 4)


def test_a_call_after_cuda_has_started_warns(host):
    host.add_nvidia(0)
    with open(host.root / "dev/nvidiactl"), pytest.warns(match="nvidia runtime has started"):
        cr.bootstrap(1, 2)


def test_chips_that_ray_has_dealt_out_form_a_slice_if_they_can(host):
    # What Ray sets for an actor with one chip.
    dealt = dict.fromkeys(("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS"), "1,1,1")
    use_tpus(host, TPU_VISIBLE_CHIPS="3", TPU_TOPOLOGY="2x2x2", **dealt, **TWO_HOSTS)

    def plan(actors, hosts):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            changes = _bootstrap.prepare(_native.Origin.scheduler, 1, actors, hosts, apply=False)
        return topology(changes), "".join(str(each.message) for each in caught)

    whole, warning = plan(4, 2)
    assert (whole["TPU_PROCESS_BOUNDS"], whole["CLOUD_TPU_TASK_ID"], warning) == ("2,2,2", "5", "")
    assert "TPU_VISIBLE_CHIPS" not in whole
    part, warning = plan(2, 2)
    assert part == {}
    assert "they hold 2 of their host's 4 chips" in warning
    part, warning = plan(4, 1)
    assert part == {}
    assert "they are on 1 of its 2 hosts" in warning
    del os.environ["TPU_TOPOLOGY"]
    assert "; set TPU_TOPOLOGY." in plan(4, 2)[1]


def test_run_prepares_ranks_and_their_replacements(host, tmp_path):
    use_tpus(host)
    with Launcher(tmp_path) as launcher:
        launcher.write_script("""
            import closeranks as cr
            new = "CLOSERANKS_JOIN" in os.environ
            with open(f"{rank}{'new' * new}.json", "w") as file:
                json.dump([dict(os.environ), cr.bootstrap()], file)
            comm = cr.init(timeout=25)
            if not new:
                comm.barrier()
                if rank == 1:
                    os._exit(3)
                try:
                    comm.barrier()
                except cr.RankFailure:
                    comm = comm.shrink().grow(1, timeout=25)
            comm.barrier()
        """)
        job = launcher.start(host.command("run", "-n", 2, "--respawn", "script.py"))
        assert job.finish() == 0, job.output
    for name, chips in {"0": "0,1", "1": "2,3", "1new": "2,3"}.items():
        environment, second_call = json.loads((tmp_path / f"{name}.json").read_text())
        assert (environment["TPU_VISIBLE_CHIPS"], second_call) == (chips, {})
        assert "LIBTPU_INIT_ARGS" not in environment  # JAX and torch_xla each want their own.


@pytest.mark.parametrize(
    ("words", "given", "status", "output"),
    [
        ("run -n 3 true", {}, 2, "closeranks: this host has 2 TPU chips, too few for 3 ranks"),
        ("run -n 2 true", {"TPU_VISIBLE_CHIPS": "0"}, 2, "must differ between the ranks"),
        ("run -n 3 echo ran", {"CLOSERANKS_ACCELERATOR": "none"}, 0, "ran"),
    ],
)
def test_run_refuses_what_tpus_cannot_do(host, tmp_path, words, given, status, output):
    use_tpus(host, count=2, **given)
    with Launcher(tmp_path) as launcher:
        job = launcher.start(host.command(*words.split()))
        assert job.finish() == status
        assert output in job.output


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize(
    ("gpu_nodes", "expected"),
    [((1, 0), [1, 0]), ((1, 1), [1, 0]), ((-1, 0), [1, 0]), ((1,), [0, 1])],
)
def test_run_binds_ranks_near_their_gpus(host, tmp_path, gpu_nodes, expected):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    for node, cpu in enumerate(cpus):
        host.write(f"sys/devices/system/cpu/cpu{cpu}/node{node}")
    for minor, node in enumerate(gpu_nodes):
        host.add_nvidia(minor, node)
    script = "echo $RANK $JAX_LOCAL_DEVICE_IDS $(grep Cpus_allowed_list /proc/self/status)"
    with Launcher(tmp_path) as launcher:
        job = launcher.start(host.command("run", "-n", 2, "sh", "-c", script), cpus=cpus)
        assert job.finish() == 0, job.output
    assert sorted(job.lines) == [
        f"{rank} {rank % len(gpu_nodes)} Cpus_allowed_list: {cpus[node]}"
        for rank, node in enumerate(expected)
    ]
