"""The start and the end of a process under `closeranks run --jax`. JAX calls both, through MPI."""

import contextlib
import os
import re
import signal
import sys
import time
from typing import Any, NoReturn

import jax
from jax._src import compiler, distributed

import closeranks
from closeranks._xla_sizes import refuse_large_collectives

_XLA_TIMEOUT_SECONDS = 1800
_COORDINATOR_LINGERS_SECONDS = 2
_COLLECTIVE_IN_HLO = re.compile("replica_groups=|source_target_pairs=")


def join() -> closeranks.Communicator:
    if (devices := _cpu_devices()) > 1:
        raise closeranks.Error(
            f"--jax takes one CPU device per process, not {devices}: start more ranks in place of "
            "setting jax_num_cpu_devices or --xla_force_host_platform_device_count"
        )
    _check_compiled_programs()
    return closeranks.init(timeout=_XLA_TIMEOUT_SECONDS, elastic=False)


def wind_down() -> bool:
    """Finishes the computations that peers may need. False if the program ends in an exception."""
    # JAX is about to wait for all processes, and its own handler swallows SIGTERM.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    if hasattr(sys, "last_value"):
        return False
    # A device runs its computations in order.
    zero = jax.device_put(0, jax.local_devices(backend="cpu")[0])
    jax.jit(lambda x: x + 1)(zero).block_until_ready()
    return True


def leave_without(dead_rank: int) -> None:
    """JAX's last exit hook would wait 100 s for the dead rank, and then abort the process."""

    def leave() -> NoReturn:
        with contextlib.suppress(Exception):
            print(f"closeranks: JAX cannot shut down without rank {dead_rank}", file=sys.stderr)
            sys.stdout.flush()
        # JAX aborts the others once the coordinator has gone, and they have errors to print.
        if distributed.global_state.process_id == 0 and distributed.global_state.num_processes > 2:
            time.sleep(_COORDINATOR_LINGERS_SECONDS)
        os._exit(1)

    if jax.distributed.is_initialized():
        vars(distributed.global_state)["shutdown"] = leave


def _check_compiled_programs() -> None:
    compile_program: Any = compiler.compile_or_get_cached

    def compile_and_check(backend: Any, module: Any, devices: Any, *rest: Any, **named: Any) -> Any:
        executable = compile_program(backend, module, devices, *rest, **named)
        if backend.platform == "cpu" and devices.size > 1:
            hlo = executable.hlo_modules()[0].to_string()
            _refuse_partial_mesh(hlo, devices.size, backend.device_count())
            refuse_large_collectives(hlo)
        return executable

    vars(compiler)["compile_or_get_cached"] = compile_and_check


def _refuse_partial_mesh(hlo: str, devices: int, processes: int) -> None:
    """XLA forms groups without giving their size, so those of two meshes could merge unnoticed."""
    if devices < processes and _COLLECTIVE_IN_HLO.search(hlo):
        raise closeranks.Error(
            f"under --jax a mesh with collectives must hold all {processes} processes, not "
            f"{devices}: use an axis of a mesh that does"
        )


def _cpu_devices() -> int:
    """As JAX will count them: its client does not exist yet."""
    configured: int = jax.config.values["jax_num_cpu_devices"]
    flags = os.environ.get("XLA_FLAGS", "")
    forced = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    return int(forced[-1]) if forced and configured < 0 else configured
