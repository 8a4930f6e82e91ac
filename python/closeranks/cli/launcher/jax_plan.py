"""`closeranks run --jax`: the variables that lead JAX to its peers and to our collectives."""

from collections.abc import Mapping
from pathlib import Path

from closeranks import _native
from closeranks.cli import output
from closeranks.cli.launcher.plan import RankPlan

_IMPLEMENTATION = "JAX_CPU_COLLECTIVES_IMPLEMENTATION"
_LAST_PORT = 65535


def for_jax(plan: RankPlan) -> RankPlan:
    job = plan.environment
    chosen = {name: value for name, value in job.items() if not _is_overruled(name, value)}
    environment = {_IMPLEMENTATION: "mpi", **_addresses(job), **chosen, **_mpi_variables(job)}
    if environment[_IMPLEMENTATION] != "mpi" and plan.rank == 0:
        output.say(f"{_IMPLEMENTATION} is set, so JAX uses {job[_IMPLEMENTATION]}, not closeranks")
    if job.get("CLOSERANKS_ELASTIC") == "1" and plan.rank == 0:
        output.say(
            "jax.distributed cannot outlive a rank, even with --elastic; "
            "closeranks.jax can, and needs no --jax"
        )
    return plan._replace(environment=environment)


def _is_overruled(name: str, value: str) -> bool:
    """What is set up for a real MPI would load our library in the wrong way."""
    if name.startswith("MPITRAMPOLINE_"):
        return name != "MPITRAMPOLINE_VERBOSE"
    return not value and name.startswith((_IMPLEMENTATION, "JAX_COORDINATOR_"))


def _addresses(job: Mapping[str, str]) -> dict[str, str]:
    """JAX gets the master's port, which is where a program that names an address expects it."""
    host, port = job["MASTER_ADDR"], int(job["MASTER_PORT"])
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    coordinator = job.get("JAX_COORDINATOR_ADDRESS") or (
        f"{host}:{job.get('JAX_COORDINATOR_PORT') or port}"
    )
    addresses = {"JAX_COORDINATOR_ADDRESS": coordinator}
    if job["GROUP_WORLD_SIZE"] == "1":
        # JAX would listen on every interface, and it lets anyone in.
        addresses["JAX_COORDINATOR_BIND_ADDRESS"] = coordinator
    elif coordinator.endswith(f":{port}"):
        next_port = port + 1 if port < _LAST_PORT else port - 1
        addresses["CLOSERANKS_STORE"] = f"tcp://{host}:{next_port}"
    return addresses


def _mpi_variables(job: Mapping[str, str]) -> dict[str, str]:
    # JAX has no variables of its own for a process's id. It tries Open MPI's before those of Slurm,
    # Kubernetes and Cloud TPU, and given an address it only checks that the URI is there.
    return {
        "MPITRAMPOLINE_LIB": str(Path(_native.__file__).with_name("libcloseranks_mpi.so")),
        "OMPI_MCA_orte_hnp_uri": "closeranks",
        "OMPI_COMM_WORLD_RANK": job["RANK"],
        "OMPI_COMM_WORLD_SIZE": job["WORLD_SIZE"],
        "OMPI_COMM_WORLD_LOCAL_RANK": job["LOCAL_RANK"],
        "OMPI_COMM_WORLD_LOCAL_SIZE": job["LOCAL_WORLD_SIZE"],
    }
