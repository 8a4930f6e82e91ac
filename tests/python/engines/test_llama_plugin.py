"""The llama.cpp plugin in a real ggml, called as ggml-rpc-server calls it."""

import ctypes
import os
import signal
import subprocess
from ctypes import CFUNCTYPE, c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from clusters import missing
from ranks import run_joined, run_ranks

BUILD = Path(__file__).parents[3] / "build/llama/quick"
PLUGIN = BUILD / "closeranks/libggml-closeranks.so"
F32, I32 = 0, 26
COUNT = 4096
AllGather = CFUNCTYPE(c_bool, c_void_p, c_void_p, c_void_p, c_size_t)


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


@pytest.fixture(autouse=True)
def _built():
    if not PLUGIN.exists():
        missing("the plugin is not built: make test-newest")


def call(name, *arguments, returns=c_void_p):
    function = getattr(ctypes.CDLL(BUILD / "bin/libggml.so", ctypes.RTLD_GLOBAL), name)
    function.restype = returns
    result = function(*arguments)
    return result and c_void_p(result) if returns is c_void_p else result


class Server:
    def __init__(self, comm):
        @AllGather
        def all_gather(_, mine, gathered, length):
            data = np.frombuffer(ctypes.string_at(mine, length), np.uint8)
            ctypes.memmove(gathered, comm.all_gather(data).tobytes(), length * comm.size)
            return True

        assert call("ggml_backend_load", bytes(PLUGIN))
        backend = call("ggml_backend_init_by_name", b"closeranks", None)
        registry = call("ggml_backend_dev_backend_reg", call("ggml_backend_get_device", backend))

        def find(name, *types):
            address = call("ggml_backend_reg_get_proc_address", registry, name)
            return CFUNCTYPE(*types)(address.value)

        find(b"ggml_backend_set_n_threads", None, c_void_p, c_int)(backend, 1)
        parameters = (c_void_p, c_int, c_int, AllGather, c_void_p)
        init_rank = find(b"ggml_backend_comm_init_rank", c_void_p, *parameters)
        self._all_reduce = find(b"ggml_backend_comm_allreduce_tensor", c_bool, c_void_p, c_void_p)
        self._free = find(b"ggml_backend_comm_free", None, c_void_p)
        self._comm = init_rank(backend, comm.rank, comm.size, all_gather, None)
        assert self._comm

    def sum(self, values, kind=F32):
        """None if the plugin reports a failure."""
        context = call("ggml_init", InitParams(1 << 20))
        tensor = call("ggml_new_tensor_1d", context, kind, c_int64(len(values)))
        data = call("ggml_get_data", tensor)
        ctypes.memmove(data, values.tobytes(), values.nbytes)
        if not self._all_reduce(self._comm, ctypes.byref(tensor)):
            return None
        return np.frombuffer(ctypes.string_at(data, values.nbytes), values.dtype)

    def free(self):
        self._free(self._comm)


def values(rank):
    return np.arange(COUNT, dtype=np.float32) * (rank + 1) + 1000


@pytest.mark.across_hosts("aab")
def test_servers_get_the_sum(capfd):
    def body(comm):
        server = Server(comm)
        total = server.sum(values(comm.rank))
        server.free()
        return total

    for total in run_joined(3, body):
        np.testing.assert_array_equal(total, sum(map(values, range(3))))
    assert "closeranks:" not in capfd.readouterr().err


def test_the_wire_format_is_taken_in_any_spelling():
    def body(comm):
        return Server(comm).sum(values(comm.rank))

    first, second = run_joined(2, body, env={"GGML_CLOSERANKS_WIRE": " E4M3 "})
    exact = values(0) + values(1)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, exact, rtol=0.15)
    assert not np.array_equal(first, exact)


def test_a_bad_setting_on_one_server_fails_the_first_sum_on_all(capfd):
    def body(comm):
        if comm.rank == 1:
            os.environ["CLOSERANKS_HEARTBEAT"] = "soon"
        server = Server(comm)
        assert server.sum(values(0)) is None
        server.free()

    run_joined(2, body)
    assert capfd.readouterr().err.count("CLOSERANKS_HEARTBEAT") == 2


def test_another_type_is_refused(capfd):
    def body(comm):
        return Server(comm).sum(np.arange(4, dtype=np.int32), I32)

    assert run_joined(2, body) == [None, None]
    assert "it is not dense float32" in capfd.readouterr().err


@pytest.mark.parametrize("in_a_sum", [True, False])
def test_a_dead_server_is_named_once(in_a_sum, capfd):
    def body(comm):
        server = Server(comm)
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if in_a_sum:
            assert server.sum(values(0)) is None
        server.free()

    run_joined(2, body, may_die=[1])
    assert capfd.readouterr().err.count("rank 1 died") == 1


def loads(**variables):
    return run_ranks(1, lambda _: bool(call("ggml_backend_load", bytes(PLUGIN))), env=variables)[0]


def test_a_bad_wire_format_is_refused(capfd):
    assert not loads(GGML_CLOSERANKS_WIRE="fp4")
    assert "GGML_CLOSERANKS_WIRE is 'fp4', but must be" in capfd.readouterr().err


def test_another_version_of_ggml_is_refused_by_name(tmp_path, capfd):
    source = 'const char* ggml_version(void) { return "0.9.4"; }'
    compiler = ["cc", "-xc", "-shared", "-fPIC", "-o", tmp_path / "version.so", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)

    def body(_):
        ctypes.CDLL(tmp_path / "version.so", ctypes.RTLD_GLOBAL)
        return bool(call("ggml_backend_load", bytes(PLUGIN)))

    assert loads()
    assert run_ranks(1, body) == [False]
    assert "built for ggml 1.0.0 (commit unknown), but the program has ggml 0.9.4" in (
        capfd.readouterr().err
    )
