"""What each rank starts with: its command, environment and CPUs."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from closeranks import _native


class RankPlan(NamedTuple):
    rank: int
    command: Sequence[str]
    environment: Mapping[str, str]
    cpus: Sequence[int]  # empty: not pinned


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


def plan_ranks(
    command: Sequence[str], ranks: int, *, port: int, bind: bool, inherited: Mapping[str, str]
) -> list[RankPlan]:
    defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    shared = {**defaults, **inherited, **_job_variables(ranks, port)}
    pin = bind and not _names_cpus_for_openmp(inherited)
    plans = []
    for rank, (cpus, threads) in enumerate(_native.share_cpus(ranks)):
        environment = shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
        if not environment.get("OMP_NUM_THREADS", "").strip():
            environment["OMP_NUM_THREADS"] = str(threads)
        plans.append(RankPlan(rank, command, environment, cpus if pin else []))
    return plans


def _job_variables(ranks: int, port: int) -> dict[str, str]:
    return {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "ROLE_WORLD_SIZE": str(ranks),
        "ROLE_NAME": "default",
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "CLOSERANKS_JOB": os.urandom(16).hex(),
        # Programs log the run id, so it must not be the secret.
        "TORCHELASTIC_RUN_ID": os.urandom(8).hex(),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        # There is no agent: rank 0 hosts torch's store.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def _names_cpus_for_openmp(environment: Mapping[str, str]) -> bool:
    """Policies such as OMP_PLACES=cores work within a rank's share; CPU numbers do not."""
    return bool(
        environment.get("GOMP_CPU_AFFINITY")
        or re.match(r"\s*[{\d]", environment.get("OMP_PLACES", ""))
        or "proclist" in environment.get("KMP_AFFINITY", "")
    )
