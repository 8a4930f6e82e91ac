"""The start and the end of a process under `closeranks run --jax`. JAX calls both, through MPI."""

import os
import re
import signal
import sys

import jax

import closeranks

_XLA_TIMEOUT_SECONDS = 1800


def join() -> closeranks.Communicator:
    if (devices := _cpu_devices()) > 1:
        raise closeranks.Error(
            f"--jax takes one CPU device per process, not {devices}: start more ranks in place of "
            "setting jax_num_cpu_devices or --xla_force_host_platform_device_count"
        )
    return closeranks.init(timeout=_XLA_TIMEOUT_SECONDS, elastic=False)


def wind_down() -> bool:
    """Finishes the computations that peers may need. False if the program ends in an exception."""
    if hasattr(sys, "last_value"):
        # JAX is about to wait for all processes, even a dead one, and it swallows SIGTERM.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return False
    # A device runs its computations in order.
    zero = jax.device_put(0, jax.local_devices(backend="cpu")[0])
    jax.jit(lambda x: x + 1)(zero).block_until_ready()
    return True


def _cpu_devices() -> int:
    """As JAX will count them: its client does not exist yet."""
    configured: int = jax.config.values["jax_num_cpu_devices"]
    flags = os.environ.get("XLA_FLAGS", "")
    forced = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    return int(forced[-1]) if forced and configured < 0 else configured
