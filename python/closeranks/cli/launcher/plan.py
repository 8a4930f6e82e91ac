"""What each rank starts with: its command, environment and CPUs."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from closeranks import _bootstrap, _native


class RankPlan(NamedTuple):
    rank: int
    command: Sequence[str]
    environment: Mapping[str, str]
    cpus: Sequence[int]  # empty: not pinned


class Nodes(NamedTuple):
    """The hosts of a job, each with a launcher of its own and as many ranks."""

    total: int = 1
    this: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int | None = None  # None: any free port


def reserve_port() -> socket.socket:
    """Holds a free port, on every address as torch's store will want it.

    While the socket stays open the kernel picks the port for nobody else. As it never listens,
    a server that sets SO_REUSEADDR can still take it.
    """
    dual_stack = socket.has_dualstack_ipv6()
    reservation = socket.socket(socket.AF_INET6 if dual_stack else socket.AF_INET)
    if dual_stack:
        reservation.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    return reservation


def is_newcomer(environment: Mapping[str, str]) -> bool:
    return environment.get("CLOSERANKS_JOIN", "").strip().lower() in ("1", "true", "yes", "on")


def has_secret(environment: Mapping[str, str]) -> bool:
    return bool(environment.get("CLOSERANKS_JOB", "").strip())


def plan_ranks(
    command: Sequence[str],
    ranks: int,
    *,
    nodes: Nodes,
    bind: bool,
    elastic: bool,
    inherited: Mapping[str, str],
) -> list[RankPlan]:
    """Raises ValueError if the ranks do not fit this host's accelerators."""
    defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    shared = {**defaults, **inherited, **_job_variables(ranks, nodes), **_job_names(nodes)}
    if elastic:
        shared["CLOSERANKS_ELASTIC"] = "1"
    # Ranks that are started later find the job by the secret that the user chose.
    if (elastic or is_newcomer(inherited)) and has_secret(inherited):
        shared["CLOSERANKS_JOB"] = inherited["CLOSERANKS_JOB"]
    pin = bind and not _names_cpus_for_openmp(inherited)
    host = _bootstrap.look_at_host(shared)
    bootstraps = [
        host.plan(_native.Origin.launcher, each, ranks, nodes.total) for each in range(ranks)
    ]
    shares = _native.share_cpus(ranks, [node for _, node, _ in bootstraps], _bootstrap.ROOT)
    plans = []
    for local_rank, (cpus, threads) in enumerate(shares):
        rank = nodes.this * ranks + local_rank
        environment = shared | bootstraps[local_rank][0]
        environment |= dict.fromkeys(("RANK", "ROLE_RANK"), str(rank))
        environment["LOCAL_RANK"] = str(local_rank)
        if not environment.get("OMP_NUM_THREADS", "").strip():
            environment["OMP_NUM_THREADS"] = str(threads)
        plans.append(RankPlan(rank, command, environment, cpus if pin else []))
    return plans


def _job_variables(ranks: int, nodes: Nodes) -> dict[str, str]:
    return {
        "WORLD_SIZE": str(nodes.total * ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "ROLE_WORLD_SIZE": str(nodes.total * ranks),
        "ROLE_NAME": "default",
        "GROUP_RANK": str(nodes.this),
        "GROUP_WORLD_SIZE": str(nodes.total),
        "MASTER_ADDR": nodes.master_addr,
        "MASTER_PORT": str(nodes.master_port),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        # There is no agent: rank 0 hosts torch's store.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def _job_names(nodes: Nodes) -> dict[str, str]:
    if nodes.total > 1:
        # The launchers never talk, so only the user can give them a common secret.
        return {"TORCHELASTIC_RUN_ID": f"closeranks-{nodes.master_port}"}
    # Programs log the run id, so it must not be the secret.
    return {"CLOSERANKS_JOB": os.urandom(16).hex(), "TORCHELASTIC_RUN_ID": os.urandom(8).hex()}


def _names_cpus_for_openmp(environment: Mapping[str, str]) -> bool:
    """Policies such as OMP_PLACES=cores work within a rank's share; CPU numbers do not."""
    return bool(
        environment.get("GOMP_CPU_AFFINITY")
        or re.match(r"\s*[{\d]", environment.get("OMP_PLACES", ""))
        or "proclist" in environment.get("KMP_AFFINITY", "")
    )
