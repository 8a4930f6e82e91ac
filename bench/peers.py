"""The programs that the native benchmark compares, each at its best settings."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

BUILD = Path(os.environ.get("BENCH_PEERS", Path(__file__).resolve().parent.parent / "build"))
# closeranks' own programs, which may be from another build than the peers.
PROGRAMS = Path(os.environ.get("BENCH_PROGRAMS", BUILD / "bench" / "bench")).resolve()


class Peer(NamedTuple):
    name: str
    command: Sequence[str]  # a launcher first and the benchmark's executable last
    environment: Mapping[str, str]
    is_mpi: bool = False
    unfit: str = ""  # why it cannot take part
    only: str = ""  # its one collective, if it lacks the others

    def has(self, collective: str) -> bool:
        return self.only in ("", collective)


def peers_for(ranks: int) -> list[Peer]:
    """closeranks comes first."""
    binding = _binding(ranks)
    default_open_mpi = _open_mpi(ranks, btl="self,sm")
    mpich = [
        *(_mpirun("mpich"), "-n", str(ranks), "-launcher", "fork", "-bind-to", binding),
        *("-hosts", "127.0.0.1", "-localhost", "127.0.0.1", _executable("mpich")),
    ]
    # MPICH has its own shared memory, but always starts a network module too.
    mpich_shm = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    floor_fits = ranks == 2 and binding != "none"
    no_floor = "" if floor_fits else "it is for 2 ranks with a CPU each"
    return [
        Peer("closeranks", _under_our_launcher(ranks, "closeranks"), {}),
        default_open_mpi,
        _with_component(default_open_mpi, "sm"),
        _with_component(default_open_mpi, "xhc"),
        Peer("MPICH", mpich, mpich_shm, is_mpi=True),
        Peer("floor", _under_our_launcher(ranks, "floor"), {}, unfit=no_floor, only="all_reduce"),
    ]


def tcp_peers_for(ranks: int) -> list[Peer]:
    """The same over loopback TCP."""
    ours = _under_our_launcher(ranks, "closeranks")
    # Those collectives components would go round TCP, through shared memory of their own.
    open_mpi = _open_mpi(ranks, btl="self,tcp", btl_tcp_if_include="lo", coll="^sm,xhc,han")
    return [Peer("closeranks", ours, {"CLOSERANKS_TRANSPORT": "tcp"}), open_mpi]


def confine_to_cores(count: int) -> bool:
    """Leaves this process and all that it starts the first cores, if there are that many.

    Those are the ones that the MPIs bind to, whereas our launcher would spread out.
    """
    cpus = _one_cpu_per_core()
    if len(cpus) >= count:
        os.sched_setaffinity(0, cpus[:count])
    return len(cpus) >= count


def _under_our_launcher(ranks: int, backend: str) -> list[str]:
    program = str(PROGRAMS / f"bench_{backend}")
    return [sys.executable, "-m", "closeranks", "run", "-n", str(ranks), program]


def _open_mpi(ranks: int, **parameters: str) -> Peer:
    binding = _binding(ranks)
    command = [
        *(_mpirun("openmpi"), "-n", str(ranks), "--host", f"localhost:{ranks}"),
        *("--bind-to", binding, "--map-by", "slot:oversubscribe" if binding == "none" else binding),
        _executable("openmpi"),
    ]
    # Its launcher cannot be told to use loopback alone, but on one host it connects nowhere else.
    environment = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1" if binding == "none" else "0",
        "OMPI_MCA_pml": "ob1",
        **{f"OMPI_MCA_{name}": value for name, value in parameters.items()},
    }
    return Peer("Open MPI", command, environment, is_mpi=True)


def _with_component(open_mpi: Peer, component: str) -> Peer:
    """Open MPI preferring one of its collectives components."""
    peer = open_mpi._replace(
        name=f"{open_mpi.name} {component}",
        environment={**open_mpi.environment, f"OMPI_MCA_coll_{component}_priority": "100"},
    )
    # It would ignore the setting of a component that it lacks, and run as the default does.
    ompi_info = Path(open_mpi.command[0]).with_name("ompi_info")
    if ompi_info.exists():
        listing = subprocess.run([ompi_info, "--parsable"], capture_output=True, text=True).stdout
        if f"mca:coll:{component}:" not in listing:
            return peer._replace(unfit=f"this build has no {component} component")
    return peer


def _mpirun(package: str) -> str:
    return str(BUILD / "venv" / package / "bin" / "mpirun")


def _executable(backend: str) -> str:
    return str(BUILD / "bench" / "bench" / f"bench_{backend}")


def _binding(ranks: int) -> str:
    """The largest thing of which each rank can have its own."""
    if ranks > len(os.sched_getaffinity(0)):
        return "none"
    return "core" if ranks <= len(_one_cpu_per_core()) else "hwthread"


def _one_cpu_per_core() -> list[int]:
    cpus = sorted(os.sched_getaffinity(0), reverse=True)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        return sorted({Path(siblings.format(cpu)).read_text(): cpu for cpu in cpus}.values())
    except OSError:
        return sorted(cpus)
