"""The jobs of test_xla_engine.py. A program, so that JAX is imported only once."""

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
from closeranks._devices import jax_backend
from device_cases import BFLOAT16, staging_notices
from oracle import assert_same_bits
from ranks import job_environment, run_joined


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
    as_one_gpu = {"_UNSHARED_PLATFORMS": (), "by_gpu_index": lambda _comm, index: "one UUID"}
    with mock.patch.multiple(jax_backend, **as_one_gpu), staging_notices() as notices:
        assert_same_bits(to_host(comm.all_reduce(x), None), expected)
    assert ["share a device" in notice for notice in notices] == [True]


def on_xla(comm, platform, port):
    join_jax(comm, platform, port)
    if platform == "cpu":
        _devices.treat_cpu_as_device()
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
        parts = np.float32([[rank, np.inf, -0.0, rank, np.nan, -0.0] for rank in range(comm.size)])
        gathered = comm.all_gather(to_device(parts[comm.rank].view(np.complex64)))
        assert_same_bits(np.asarray(gathered).view(np.float32), parts.ravel())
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
        jax_backend.JaxBackend.all_reduce = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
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


def without_jax_distributed(comm, platform):
    x = jax.device_put(own(comm.rank))
    if platform == "cpu":
        with staging_notices() as notices:
            assert_same_bits(to_host(comm.all_reduce(x), None), own(0) + own(1))
        assert notices == [], "an array on the CPU needs no backend"
        _devices.treat_cpu_as_device()
    with staging_notices() as notices:
        assert_same_bits(to_host(comm.all_reduce(x), None), own(0) + own(1))
        work = comm.all_gather(x.astype(BFLOAT16), async_op=True)
        assert_same_bits(np.asarray(work.output), np.hstack([own(0), own(1)]).astype(BFLOAT16))
    assert ["jax.distributed is not initialised" in notice for notice in notices] == [True]


def check_staged(platform):
    run_joined(2, lambda comm: without_jax_distributed(comm, platform))


def check_xla(platform):
    with job_environment(3) as spare:
        port = spare["MASTER_PORT"]
        results = run_joined(3, lambda comm: on_xla(comm, platform, port), may_die=[2], timeout=200)
    assert results[2].exit_code == -signal.SIGKILL


if __name__ == "__main__":
    for job in sys.argv[2:]:
        {"staged": check_staged, "xla": check_xla}[job](sys.argv[1])
