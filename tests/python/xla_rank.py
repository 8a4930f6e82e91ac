"""One rank of test_xla_engine.py. JAX does not survive a fork, so this is a program."""

import os
import signal
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import closeranks as cr
import device_cases
from closeranks import _devices
from closeranks._devices import jax_engine
from device_cases import BFLOAT16, staging_notices
from oracle import assert_same_bits


def to_host(array, dtype):
    assert isinstance(array, jax.Array)
    return np.asarray(array)


def join_jax(comm, platform, port):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_enable_recoverability", True)
    jax.distributed.initialize(
        address,
        comm.size,
        comm.rank,
        local_device_ids=[comm.rank] if platform == "cuda" else None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


def own(member):
    return np.arange(12, dtype=np.float32) + 100 * member


def check_staging_on_a_shared_device(comm, x, expected):
    """Counted as GPUs are, the ranks' CPU devices are one and the same."""
    with mock.patch.object(jax_engine, "_UNSHARED_PLATFORMS", ()), staging_notices() as notices:
        assert_same_bits(to_host(comm.all_reduce(x), None), expected)
    assert ["share a device" in notice for notice in notices] == [True]


def on_xla(comm, platform, port):
    join_jax(comm, platform, port)
    # Not the first device, nor the runtime's order of ranks.
    device = jax.local_devices()[-1]
    member, world, comm = comm.rank, comm, comm.split(0, -comm.rank)

    def to_device(array):
        with jax.enable_x64(array.dtype.itemsize == 8):
            return jax.device_put(array, device)

    dtypes = [np.dtype(name) for name in ("bool", "float8_e4m3fn", "bfloat16", "float64")]
    pairs = [("float32", "avg"), ("int32", "max"), (BFLOAT16, "sum"), ("float16", "premul_sum")]
    listed = [
        *device_cases.movements(comm.size, dtypes, 8),
        *device_cases.reductions(comm.size, pairs),
    ]
    with staging_notices() as notices:
        device_cases.check(comm, listed, to_device, to_host)
        # XLA flushes subnormal numbers to zero.
        device_cases.check_wire(comm, "hif8", np.float32, to_device, to_host, subnormals=False)
    assert notices == []

    x = to_device(own(member))
    with pytest.raises(cr.Mismatch, match="op"):
        comm.all_reduce(x, "max" if comm.rank else "sum")
    with pytest.raises(cr.Mismatch if comm.rank else ValueError, match="out must be None"):
        comm.all_reduce(x, out=None if comm.rank else x)

    if platform == "cpu":
        check_staging_on_a_shared_device(comm.split(0), x, own(0) + own(1) + own(2))

    world.barrier()
    if member == 2:
        jax_engine.JaxEngine.all_reduce = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(cr.RankFailure) as failure:
        comm.all_reduce(x)
    assert failure.value.members == [2]
    comm = comm.shrink()
    with staging_notices() as notices:
        assert_same_bits(np.asarray(comm.all_reduce(x)), own(0) + own(1))
    assert notices == []
    # It holds JAX's coordinator, whose loss would abort a rank that is still there.
    if member == 0:
        with pytest.raises(cr.RankFailure):
            comm.barrier()


def without_jax_distributed(comm):
    x = jax.device_put(own(comm.rank))
    with staging_notices() as notices:
        assert_same_bits(to_host(comm.all_reduce(x), None), own(0) + own(1))
        work = comm.all_gather(x.astype(BFLOAT16), async_op=True)
        assert_same_bits(np.asarray(work.output), np.hstack([own(0), own(1)]).astype(BFLOAT16))
    assert ["jax.distributed is not initialised" in notice for notice in notices] == [True]


def main(scenario, platform, port):
    comm = cr.init()
    if scenario == "staged" and platform == "cpu":
        with staging_notices() as notices:
            total = comm.all_reduce(jax.device_put(own(comm.rank)))
        assert_same_bits(to_host(total, None), own(0) + own(1))
        assert notices == [], "an array on the CPU needs no engine"
    if platform == "cpu":
        _devices.treat_cpu_as_device()
    if scenario == "staged":
        return without_jax_distributed(comm)
    on_xla(comm, platform, port)
    # The program that the kill cut short may still be running in XLA.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
