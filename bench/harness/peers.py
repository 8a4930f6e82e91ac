"""The programs that the native benchmark compares, each at its best settings."""

import functools
import os
import platform
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

BUILD = Path(os.environ.get("BENCH_PEERS", Path(__file__).resolve().parents[2] / "build"))
# closeranks' own programs, which may be from another build than the peers.
PROGRAMS = Path(os.environ.get("BENCH_PROGRAMS", BUILD / "bench" / "bench")).resolve()
_LOOPBACK = ("-hosts", "127.0.0.1", "-localhost", "127.0.0.1")


class Peer(NamedTuple):
    name: str
    command: Sequence[str]  # a launcher first and the benchmark's executable last
    environment: Mapping[str, str]
    is_mpi: bool = False
    unfit: str = ""  # why it cannot take part
    only: Collection[str] = ()  # its collectives, if it lacks some
    flags: Sequence[str] = ()  # for the executable

    def has(self, collective: str) -> bool:
        return not self.only or collective in self.only


def peers_for(ranks: int) -> list[Peer]:
    """closeranks comes first."""
    open_mpi = _open_mpi(ranks, btl="self,sm")
    # For the other collectives, sm and xhc would only repeat the default.
    partial = open_mpi._replace(only=["all_reduce", "broadcast"])
    no_floor = "" if ranks == 2 and _binding(ranks) != "none" else "it is for 2 ranks, a CPU each"
    return [
        Peer("closeranks", under_our_launcher(ranks, PROGRAMS / "bench_closeranks"), {}),
        open_mpi,
        # Without the kernel's single copy, it is faster at some sizes and slower at others.
        _open_mpi(ranks, btl="self,sm", smsc="^cma")._replace(name="Open MPI, no CMA"),
        _with_component(partial, "sm"),
        _with_component(partial, "xhc"),
        _ucc(ranks),
        _mpich(ranks),
        _intel_mpi(ranks),
        _tuned_as_for_xeon(_intel_mpi(ranks)),
        Peer(
            "floor",
            under_our_launcher(ranks, PROGRAMS / "bench_floor"),
            {},
            unfit=no_floor,
            only=["all_reduce"],
        ),
    ]


def variants_of(ours: Peer) -> tuple[Peer, Peer]:
    """closeranks without its algorithms for two ranks, and with slow system calls."""
    general = [*ours.command[:-1], str(PROGRAMS / "bench_general")]
    preload = {"LD_PRELOAD": str(PROGRAMS / "libbench_slow_yield.so")}
    return (
        ours._replace(name="closeranks, general", command=general),
        ours._replace(name="closeranks, slow yield", environment=preload),
    )


def tcp_peers_for(ranks: int) -> list[Peer]:
    """The same over loopback TCP."""
    ours = under_our_launcher(ranks, PROGRAMS / "bench_closeranks")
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


def under_our_launcher(ranks: int, *program: str | Path) -> list[str]:
    return [sys.executable, "-m", "closeranks", "run", "-n", str(ranks), *map(str, program)]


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
    listing = _components(Path(open_mpi.command[0]).with_name("ompi_info"))
    if listing and f"mca:coll:{component}:" not in listing:
        hint = ", which is new in Open MPI 6" if component == "xhc" else ""
        return peer._replace(unfit=f"this build has no {component} component{hint}")
    return peer


@functools.cache
def _components(ompi_info: Path) -> str:
    try:
        return subprocess.run([ompi_info, "--parsable"], capture_output=True, text=True).stdout
    except OSError:
        return ""


def _ucc(ranks: int) -> Peer:
    """From conda-forge, since PyPI's Open MPI is built without UCC."""
    # By default it takes UCX only for a network card.
    ucx = {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    pypi = _open_mpi(ranks, btl="self,sm", coll_ucc_enable="1", **ucx)
    mpirun = BUILD / "conda" / "openmpi" / "bin" / "mpirun"
    peer = pypi._replace(
        command=[str(mpirun), *pypi.command[1:-1], _executable("ucc")],
        environment={**pypi.environment, "UCX_TLS": "self,sm"},
    )
    if not mpirun.exists():
        peer = peer._replace(
            unfit="only conda-forge's build has it; install micromamba to get that"
        )
    return _with_component(peer, "ucc")._replace(name="Open MPI UCC")


def _mpich(ranks: int) -> Peer:
    command = [
        *(_mpirun("mpich"), "-n", str(ranks), "-launcher", "fork", "-bind-to", _binding(ranks)),
        *(*_LOOPBACK, _executable("mpich")),
    ]
    # It has its own shared memory, but always starts a network module too.
    environment = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    return Peer("MPICH", command, environment, is_mpi=True)


def _intel_mpi(ranks: int) -> Peer:
    root = BUILD / "venv" / "intelmpi"
    command = [
        *(str(root / "bin" / "mpiexec.hydra"), "-n", str(ranks), "-bootstrap", "fork"),
        *(*_LOOPBACK, _executable("intelmpi")),
    ]
    environment = {"I_MPI_ROOT": str(root), "I_MPI_FABRICS": "shm"}
    if _binding(ranks) == "none":
        environment |= {"I_MPI_PIN": "0", "I_MPI_WAIT_MODE": "1"}
    unfit = "" if platform.machine() == "x86_64" else "it is for x86-64 only"
    return Peer("Intel MPI", command, environment, is_mpi=True, unfit=unfit)


def _tuned_as_for_xeon(intel: Peer) -> Peer:
    """On other makers' CPUs it takes generic settings, which are slower for large calls."""
    tuning = f"{intel.environment['I_MPI_ROOT']}/opt/mpi/etc/tuning_icx_shm.dat"
    settings = {"I_MPI_SHM": "clx_avx2", "I_MPI_TUNING_BIN": tuning}
    return intel._replace(
        name="Intel MPI, Xeon tuning", environment={**intel.environment, **settings}
    )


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
