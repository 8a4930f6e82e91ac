"""torch tensors on a device. On "cpu" they only count as such, and Gloo is the backend."""

import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import cases
import closeranks as cr
import device_cases
from closeranks import _devices, _native
from closeranks._devices import context, torch_backend, watchdog, workers
from closeranks._devices.torch_operands import TorchOperands
from device_cases import BFLOAT16, GPUS, PLATFORMS, WIRES, staging_notices, torch_converters
from growing import LIMIT, run_growing
from layouts import Torch
from oracle import assert_same_bits
from ranks import FOREVER, interrupt_once_asleep, run_joined, run_program

on_each_platform = pytest.mark.parametrize("platform", PLATFORMS)


def run_on(platform, size, body, **options):
    """Calls body(comm, device)."""

    def take_device(comm):
        if platform == "cpu":
            _devices.treat_cpu_as_device()
            return body(comm, torch.device("cpu"))
        if size > GPUS:  # NCCL lets ranks share a GPU if it takes them for different hosts.
            os.environ.update(NCCL_HOSTID=f"host{comm.rank}", NCCL_SOCKET_IFNAME="lo")
            os.environ.update(NCCL_IB_DISABLE="1", NCCL_NET_PLUGIN="none")
        return body(comm, torch.device("cuda", comm.rank % GPUS))

    return run_joined(size, take_device, **options)


def own(member, device):
    return torch.arange(1000.0, device=device) + 1000 * member


def assert_sum(result, members):
    assert torch.equal(result.cpu(), sum(own(member, "cpu") for member in members))


def instead_of_backend_call(name, action):
    """Once, this rank does something else where it would enter the backend."""
    real = getattr(torch_backend.TorchBackend, name)

    def replacement(*arguments):
        setattr(torch_backend.TorchBackend, name, real)
        action()
        return real(*arguments)

    setattr(torch_backend.TorchBackend, name, replacement)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on_each_platform
@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "tcp"), (3, "auto")])
def test_collectives(platform, size, transport):
    floats = ["float32", "float64", "float16", BFLOAT16]
    pairs = [(dtype, op) for dtype in floats for op in ("avg", "premul_sum")]
    pairs += [
        (dtype, op)
        for dtype in [*floats, "int8", "uint8", "int32", "int64"]
        for op in ("sum", "prod", "min", "max")
    ]
    listed = [
        *device_cases.movements(size, Torch.dtypes, 80),
        *device_cases.reductions(size, pairs),
    ]

    def body(comm, device):
        with staging_notices() as notices:
            device_cases.check(comm, listed, *torch_converters(device))
            for wire in WIRES:
                for dtype in map(np.dtype, ("float32", "float16", BFLOAT16)):
                    uneven = dtype == BFLOAT16
                    device_cases.check_wire(
                        comm, wire, dtype, *torch_converters(device), uneven=uneven
                    )
            x = device_cases.awkward_floats(comm.rank, 5, np.float32)
            sent = comm.broadcast(torch.tensor(x, device=device), size - 1, wire="hif8")
            expected = comm.broadcast(x, size - 1, wire="hif8")
            assert_same_bits(sent.cpu().numpy(), expected, any_nan=True)
            large = torch.full([3], 60000.0, dtype=torch.float16, device=device)
            assert torch.equal(comm.all_reduce(large, "avg"), large)
        assert not notices
        assert not dist.is_initialized()

    run_on(platform, size, body, env={"CLOSERANKS_TRANSPORT": transport})


def test_strided_and_overlapping_outputs():
    listed = [
        case
        for case in cases.random_cases(2, 240, kind=Torch, most_bytes=2**10)
        if case.collective in ("broadcast", "all_gather", "all_to_all")
    ]
    run_on("cpu", 2, lambda comm, _: cases.check(comm, listed))


@on_each_platform
def test_outputs_and_work(platform):
    def body(comm, device):
        weight = torch.nn.Parameter(own(comm.rank, device))
        assert comm.all_reduce(weight, out=weight) is weight
        assert_sum(weight.data, [0, 1])
        with torch.inference_mode():
            x = own(comm.rank, device)
            assert_sum(comm.all_reduce(x, out=x), [0, 1])
        assert_sum(comm.all_reduce((own(comm.rank, device) * 1j).conj().imag).neg(), [0, 1])

        if comm.rank == 1:
            comm.recv(np.zeros(1), 0)
        x = own(comm.rank, device)
        work = comm.all_reduce(x, async_op=True)
        output = work.output
        x.data = torch.empty(0, device=device)
        if comm.rank == 0:
            with pytest.raises(cr.Timeout):
                work.wait(0.01)
            assert not work.done()
            comm.send(np.zeros(1), 1)
        assert comm.all_reduce(np.array([comm.rank + 1])) == 3
        assert isinstance(work, cr.Work)
        assert work.wait() is output
        assert_sum(output, [0, 1])

        work = comm.all_reduce(own(comm.rank, device), async_op=True)
        comm.close()
        assert work.done()
        assert_sum(work.wait(), [0, 1])
        with pytest.raises(cr.Error, match="closed"):
            comm.all_reduce(output)

    run_on(platform, 2, body)


@on_each_platform
def test_calls_are_checked_before_the_backend_sees_them(platform):
    def body(comm, device):
        x, odd = own(comm.rank, device), comm.rank == 1
        disagreements = {
            "count": lambda **k: comm.all_reduce(x[odd:], **k),
            "dtype": lambda **k: comm.all_gather(x.int() if odd else x, **k),
            "op": lambda **k: comm.reduce_scatter(x, "max" if odd else "sum", **k),
            "root": lambda **k: comm.broadcast(x, comm.rank, **k),
            "wire": lambda **k: comm.all_gather(x, wire="e4m3" if odd else None, **k),
            "rank 1 sends": lambda **k: comm.all_to_all(
                x, send_splits=[400, 600] if odd else None, recv_splits=[500, 500 + 100 * odd], **k
            ),
            "device: .* the host": lambda **k: comm.all_reduce(x.cpu().numpy() if odd else x, **k),
        }

        def while_capturing():
            module = getattr(torch, platform)
            with mock.patch.object(module, "is_current_stream_capturing", create=True):
                comm.all_reduce(x)

        bad_calls = [
            (ValueError, "captured in a graph", while_capturing),
            (ValueError, "unknown op", lambda: comm.all_reduce(x, "mean")),
            (TypeError, "not defined on", lambda: comm.all_reduce(x, "xor")),
            (ValueError, "out has", lambda: comm.all_reduce(x, out=x[1:])),
            (TypeError, "one dtype", lambda: comm.all_reduce(x, out=x.int())),
            (TypeError, "out must be", lambda: comm.all_reduce(x, out=np.zeros(1000, "f4"))),
            (TypeError, "x must be", lambda: comm.all_reduce(np.zeros(1000, "f4"), out=x)),
            (ValueError, "share memory", lambda: comm.all_reduce(x, out=x[:1].expand(1000))),
            (ValueError, "does not divide", lambda: comm.reduce_scatter(x[1:])),
            (ValueError, "dim is 1", lambda: comm.all_gather(x, 1)),
            (ValueError, "own piece", lambda: comm.all_gather(x, splits=[1000, 999])),
            (ValueError, "root is 2", lambda: comm.broadcast(x, 2)),
            (TypeError, "x must be", lambda: comm.broadcast(None, 1, out=x)),
            (ValueError, "not in CPU memory", lambda: comm.reduce(x)),
        ]
        for _ in ("before the backend is connected", "and after"):
            for field, call in disagreements.items():
                with pytest.raises(cr.Mismatch, match=field):
                    call()
                work = call(async_op=True)
                with pytest.raises(cr.Mismatch, match=field):
                    work.wait()
            for error, text, call in bad_calls:
                with pytest.raises(error if odd else cr.Mismatch, match=text):
                    call() if odd else comm.all_reduce(x)
            assert_sum(comm.all_reduce(x), [0, 1])

    run_on(platform, 2, body)


@on_each_platform
@pytest.mark.parametrize("reason", ["share a device", "no backend"])
def test_all_ranks_stage_where_no_backend_fits(platform, reason):
    listed = [
        case
        for case in cases.random_cases(2, 80, kind=Torch, most_bytes=2**10)
        if case.collective not in ("reduce", "gather", "scatter")
        and not case.arguments[0].get("op")
    ]
    listed += device_cases.reductions(2, [("float32", "sum"), ("int16", "xor"), ("int32", "avg")])

    def body(comm, device):
        if reason == "no backend" and comm.rank == 1:
            del dist.Backend.default_device_backend_map[platform]
        elif reason == "share a device" and platform == "cpu":
            torch_backend.device_identity = lambda *_: "the only one"
        elif reason == "share a device":
            device = torch.device("cuda", 0)
        instead_of_backend_call("connect", die)
        with staging_notices() as notices:
            device_cases.check(comm, listed, *torch_converters(device))
        assert len(notices) == 1
        assert reason in notices[0]

    run_on(platform, 2, body)


@on_each_platform
def test_calls_that_the_backend_lacks_are_staged(platform):
    pairs = [("int16", "sum"), ("int32", "avg"), ("int16", "sum"), ("float32", "sum")]

    def body(comm, device):
        with staging_notices() as notices:
            device_cases.check(comm, device_cases.reductions(2, pairs), *torch_converters(device))
            x = own(comm.rank, device)
            total = comm.all_reduce(x, wire="e4m3").cpu().numpy()
            assert_same_bits(total, comm.all_reduce(x.cpu().numpy(), wire="e4m3"))
        reasons = ["'sum' of int16", "'avg' of int32", "all_reduce in 8 bits"]
        assert all(reason in notice for reason, notice in zip(reasons, notices, strict=True))

    run_on(platform, 2, body)


@on_each_platform
@pytest.mark.parametrize(
    ("victim", "moment", "async_op", "settings"),
    [
        (0, "all_reduce", False, {"CLOSERANKS_ELASTIC": "1"}),
        (2, "all_reduce", True, {}),
        (0, "connect", False, {}),
        (1, "verify", True, {"CLOSERANKS_ELASTIC": "1", "CLOSERANKS_TRANSPORT": "tcp"}),
    ],
)
def test_survivors_of_a_kill_shrink_and_go_on(platform, victim, moment, async_op, settings):
    survivors = [member for member in range(3) if member != victim]

    def body(comm, device):
        member = comm.rank
        x = own(member, device)
        if moment != "connect":
            assert_sum(comm.all_reduce(x), range(3))
        if member == victim:
            instead_of_backend_call(moment, die)
        # Without `elastic`, a rank that is slow to leave one call may fail in it for the next.
        comm.barrier()
        with pytest.raises(cr.RankFailure) as failure:
            work = comm.all_reduce(x, out=x, async_op=async_op)
            if async_op:
                eventually(work.done)  # Nobody needs to wait for the backend to be aborted.
                work.wait()
        assert failure.value.members == [victim]
        assert_sum(x, [member])
        comm = comm.shrink()
        assert_sum(comm.all_reduce(x, out=x), survivors)

    run_on(platform, 3, body, may_die=[victim], env=settings)


def test_grow_finishes_pending_calls_and_the_newcomer_joins_the_next_backend():
    def all_three(comm):
        _devices.treat_cpu_as_device()
        with staging_notices() as notices:
            assert_sum(comm.all_reduce(own(comm.rank, "cpu")), range(3))
        assert notices == []

    def founder(comm):
        _devices.treat_cpu_as_device()
        x = own(comm.rank, "cpu")
        assert_sum(comm.all_reduce(x), [0, 1])
        instead_of_backend_call(
            "all_reduce", lambda: eventually(lambda: _native.latest(comm).epoch)
        )
        work = comm.all_reduce(x, async_op=True)
        grown = comm.grow(1)
        assert work.done()
        assert_sum(work.wait(), [0, 1])
        all_three(grown)

    run_growing(2, 1, founder, lambda _: all_three(cr.init(timeout=LIMIT)))


def test_ctrl_c_lets_the_write_of_the_output_end():
    deliver = TorchOperands.deliver

    def body(comm, device):
        def deliver_after_ctrl_c(operands, result):
            interrupt_once_asleep()
            eventually(lambda: _native.fault(comm))
            deliver(operands, result)

        TorchOperands.deliver = deliver_after_ctrl_c
        context._SECONDS_TO_RELEASE = FOREVER
        out = torch.zeros(1000)
        with pytest.raises(KeyboardInterrupt):
            comm.all_reduce(own(1, device), out=out)
        assert_sum(out, [1])

    run_on("cpu", 1, body)


@on_each_platform
@pytest.mark.parametrize("trouble", ["error", "frozen", "interrupt", "timeout"])
def test_trouble_in_the_backend_reaches_all_ranks(platform, trouble):
    sound = torch_backend.TorchBackend.all_reduce

    def fail():
        raise MemoryError("out of device memory")

    def interrupt_and_stall():
        interrupt_once_asleep()
        threading.Event().wait()

    action, raised, text = {
        "error": (fail, cr.Error, "rank 1 failed in all_reduce: out of device memory"),
        "frozen": (lambda: os.kill(os.getpid(), signal.SIGSTOP), cr.RankFailure, "rank 1 gave no"),
        "interrupt": (interrupt_and_stall, cr.Error, "rank 1 was interrupted"),
        "timeout": (threading.Event().wait, cr.Timeout, "all_reduce timed out"),
    }[trouble]

    def body(comm, device):
        x = own(comm.rank, device)
        assert_sum(comm.all_reduce(x), [0, 1])
        processes = comm.all_gather(np.array([os.getpid()]))
        if comm.rank == 1:
            instead_of_backend_call("all_reduce", action)
        if trouble == "error" and comm.rank == 1:
            watchdog._SECONDS_TO_FIND_CULPRIT = 0.05  # It would find nobody else.
        comm.barrier()
        if trouble == "timeout" and comm.rank == 0:
            _native.set_timeout(comm, 0.3)
        if trouble == "interrupt" and comm.rank == 1:
            with pytest.raises(KeyboardInterrupt):
                comm.all_reduce(x)
        else:
            with pytest.raises(raised, match=text):
                comm.all_reduce(x)
        with pytest.raises(raised, match=text):
            comm.barrier()
        if trouble == "frozen":
            os.kill(processes[1], signal.SIGKILL)
        torch_backend.TorchBackend.all_reduce = sound
        _native.set_timeout(comm, FOREVER)
        comm = comm.shrink()
        assert_sum(comm.all_reduce(x), comm.members)
        assert comm.size == (1 if trouble == "frozen" else 2)

    frozen = trouble == "frozen"
    settings = {"CLOSERANKS_HEARTBEAT": "2"} if frozen else {}
    run_on(platform, 2, body, may_die=[1] if frozen else [], env=settings)


@pytest.mark.parametrize("async_op", [False, True])
def test_time_in_which_the_rank_is_stopped_does_not_count(async_op):
    def body(comm, device):
        processes = comm.all_gather(np.array([os.getpid()]))
        alone = comm.split(comm.rank)
        if comm.rank == 1:
            stat = Path(f"/proc/{processes[0]}/stat")
            eventually(lambda: stat.read_text().rpartition(")")[2].split()[0] == "T")
            time.sleep(2.5)
            os.kill(processes[0], signal.SIGCONT)
            return

        def stop_in_the_wait():
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.1)  # The waiter looks at the clock before the call ends.

        x = alone.all_reduce(own(0, device))
        instead_of_backend_call("all_reduce", stop_in_the_wait)
        _native.set_timeout(alone, 2)
        result = alone.all_reduce(x, async_op=async_op)
        assert_sum(result.wait(2) if async_op else result, [0])

    run_on("cpu", 2, body)


def test_a_handlers_exception_comes_through_while_the_backend_connects():
    def body(comm, device):
        def signal_and_stall():
            assert os.environ["FOR_THE_BACKEND"] == "ours"
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait()

        os.environ["FOR_THE_BACKEND"] = "the program's"
        torch_backend._SURVIVING_ERRORS["gloo"] = {"FOR_THE_BACKEND": "ours"}
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        if comm.rank == 0:
            instead_of_backend_call("_make_group", signal_and_stall)
        raised, text = [(SystemExit, "7"), (cr.Error, "rank 0 was interrupted")][comm.rank]
        with pytest.raises(raised, match=text):
            comm.all_reduce(own(comm.rank, device))
        assert os.environ["FOR_THE_BACKEND"] == "the program's"

    run_on("cpu", 2, body)


def test_a_rank_without_threads_fails_the_call_and_can_retry():
    def body(comm, device):
        start, x = workers.Worker.start, own(comm.rank, device)

        def start_all_but_the_last(worker):
            if comm.rank == 1 and worker.name.endswith("abort"):
                raise RuntimeError("can't start new thread")
            start(worker)

        with (
            mock.patch.object(workers.Worker, "start", start_all_but_the_last),
            pytest.raises([cr.Mismatch, RuntimeError][comm.rank], match="start new thread") as kept,
        ):
            comm.all_reduce(x)
        assert_sum(comm.all_reduce(x), [0, 1])
        comm.barrier()
        comm.close()
        eventually(lambda: threading.active_count() == 1)
        assert kept.value.__traceback__

    run_on("cpu", 2, body)


@pytest.mark.parametrize("ending", ["close", "shrink", "drop"])
def test_the_backend_and_its_threads_are_released(ending):
    def held():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    def use_a_child(comm, device):
        # An earlier child that was dropped lets go in the background, which would hide this one.
        eventually(lambda: threading.active_count() == 1)
        child = comm.split(0, -comm.rank)
        before = held()
        assert torch.equal(child.broadcast(own(comm.rank, device)), own(1, device))
        assert held() > before
        comm.barrier()
        if ending == "shrink":
            child = child.shrink()
            eventually(lambda: threading.active_count() == 1)
        if ending != "drop":
            child.close()
            return child
        return None

    def body(comm, device):
        gc.disable()
        # The first use starts threads that belong to the process.
        kept = [use_a_child(comm, device)]
        eventually(lambda: threading.active_count() == 1)
        threads, descriptors = held()
        kept += [use_a_child(comm, device) for _ in range(3)]
        eventually(lambda: held()[0] <= threads and held()[1] <= descriptors)
        comm.barrier()

    run_on("cpu", 2, body)


def test_the_interpreter_exits_cleanly_with_a_call_pending():
    source = """
        import torch
        import closeranks as cr
        from closeranks import _devices

        _devices.treat_cpu_as_device()
        comm = cr.init()
        print(comm.all_reduce(torch.ones(1)).item())
        comm.all_reduce(torch.ones(2**22), async_op=True)
    """
    assert (
        run_program(1, source)[0].splitlines()[-1] == "1.0"
    )  # Older Gloo says that it is connected.
