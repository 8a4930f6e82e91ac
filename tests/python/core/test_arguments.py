"""What is done with arguments before a call starts, and with its arrays after it has ended."""

import ctypes
import gc
import itertools
import os
import signal
import sys
import weakref

import numpy as np
import pytest

import closeranks as cr
from layouts import Dlpack
from ranks import run_joined

NOT_UNICODE = os.fsdecode(b"caf\xe9")


def test_an_array_that_means_more_than_its_bytes_is_refused():
    class Metres(np.ndarray):
        def __array_ufunc__(self, *_args, **_keywords):
            return NotImplemented

    class Tagged(np.ndarray):
        pass

    def body(comm):
        x = np.arange(4, dtype=np.float32).reshape(2, 2) + comm.rank
        ids, experts = np.array([[0], [1]]), cr.Experts(comm, 2)
        for bad in (np.ma.array(x, mask=x > 1), x.view(Metres)):
            for call in (
                comm.all_reduce,
                lambda out: comm.all_reduce(x, out=out),
                lambda tokens: experts.dispatch(tokens, ids),
                lambda chunk: cr.sharding.gather_flat(chunk, comm),
            ):
                with pytest.raises(TypeError if comm.rank else cr.Mismatch, match="not simply its"):
                    call(bad if comm.rank else x)
            for call in (
                lambda x: cr.quantize(x, "e4m3"),
                lambda x: cr.formats.encode(x, "e4m3"),
                lambda x: comm.send(x, 0),
                comm.recv,
            ):
                with pytest.raises(TypeError, match=type(bad).__name__):
                    call(bad)
        assert comm.all_reduce(x.view(Tagged)).tolist() == [[1, 3], [5, 7]]
        chunk = cr.sharding.split_flat(x.view(np.matrix), comm)
        assert chunk.tolist() == x[comm.rank].tolist()

    run_joined(2, body)


def test_dlpack_memory_is_written_only_if_it_says_so_and_read_if_it_is_the_hosts():
    class Unversioned(Dlpack):
        def __dlpack__(self):
            return self._array.__dlpack__()

    def on_device(array, device_type):
        class Moved(Dlpack):
            def __dlpack__(self, **options):
                capsule = array.__dlpack__(**options)
                read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
                managed = read(("PyCapsule_GetPointer", ctypes.pythonapi))
                words = ctypes.cast(
                    managed(capsule, b"dltensor_versioned"), ctypes.POINTER(ctypes.c_int32)
                )
                words[10] = device_type
                return capsule

        return Moved(array)

    def body(comm):
        x, out = np.arange(3.0) + comm.rank, np.zeros(3)
        assert comm.all_reduce(Unversioned(x)).tolist() == [1, 3, 5]
        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(x, out=Unversioned(out))
        assert not out.any()
        cuda, cuda_host, rocm_host = 2, 3, 11
        comm.all_reduce(on_device(x, cuda_host), out=on_device(out, rocm_host))
        assert out.tolist() == [1, 3, 5]
        with pytest.raises(ValueError, match="not in CPU memory"):
            comm.all_reduce(on_device(x, cuda))
        with pytest.raises(TypeError, match="cannot be had as DLPack"):
            comm.all_reduce(Dlpack(np.array(["text"])))

    run_joined(2, body)


def test_a_list_is_not_read_past_the_length_that_it_may_have():
    class Unreadable:
        def __len__(self):
            return 10**12

        def __iter__(self):
            raise AssertionError("it was read")

    def body(comm):
        x = np.ones(2)
        for huge in (
            itertools.repeat(0),
            itertools.count(),
            range(10**30),
            Unreadable(),
            np.broadcast_to(0, 10**12),
        ):
            for call, message in [
                (lambda items: comm.all_gather(x, splits=items), "splits for 1 ranks"),
                (lambda items: comm.all_to_all(x, recv_splits=items), "splits for 1 ranks"),
                (lambda items: comm.shrink(items), "exclude has"),
                (lambda items: comm.elastic_info(exclude=items), "exclude has"),
                (lambda items: comm.barrier(elastic_info=items), "elastic_info has"),
                (lambda items: cr.Experts(comm, 2, placement=items), "the placement lists"),
                (lambda items: cr.Experts(comm, 1, placement=[items]), "placement has"),
            ]:
                with pytest.raises(ValueError, match=message):
                    call(huge)
        with pytest.raises(TypeError, match="each split must be an integer"):
            comm.all_gather(x, splits=np.broadcast_to(0, (1, 10**12)))

    run_joined(1, body)


def test_a_number_or_a_list_given_as_an_array_is_read_in_its_turn():
    def body(comm):
        def being_filled(values):
            """Rank 1 fills it only once rank 0 has begun to."""
            values = np.array(values)
            out = np.zeros((5, *values.shape), values.dtype)
            if comm.rank == 1:
                comm.recv(np.empty(1), 0)
            comm.broadcast(np.stack([values] * 5), 1, out=out, async_op=True)
            if comm.rank == 0:
                comm.send(np.ones(1), 1)
            return out[3, ...]

        x = np.arange(comm.rank + 1.0) + 10 * comm.rank
        assert comm.all_gather(x, splits=being_filled([1, 2])).tolist() == [0, 10, 11]
        assert comm.broadcast(x[:1], being_filled(1)).tolist() == [10]
        assert comm.all_reduce(x[:1] + 1, "premul_sum", factor=being_filled(0.5)).tolist() == [6]
        assert comm.agree(being_filled(True))

        # A call that writes only the memory beside it is not waited for.
        memory = np.array([0, 0, 0, 1, 2, 0, 0, 0])
        if comm.rank == 1:
            comm.recv(np.empty(1), 0)
        for part in (memory[:3], memory[5:]):
            comm.all_reduce(part, out=part, async_op=True)
        work = comm.all_gather(x, splits=memory[3:5], async_op=True)
        if comm.rank == 0:
            comm.send(np.ones(1), 1)
        assert work.wait().tolist() == [0, 10, 11]

    run_joined(2, body)


def test_text_that_is_not_unicode_is_reported():
    class Mute(Exception):
        def __str__(self):
            raise NotImplementedError

    def raising(error):
        raise error
        yield

    odd = type("Odd", (), {"__module__": NOT_UNICODE, "__qualname__": NOT_UNICODE})()

    def body(comm):
        x = np.ones(1)
        for keywords, error, message in [
            ({"splits": raising(OSError(NOT_UNICODE))}, OSError, "caf"),
            ({"splits": raising(KeyError("a\0b"))}, KeyError, "a"),
            ({"wire": NOT_UNICODE}, ValueError, r"caf\\udce9"),
            ({NOT_UNICODE: 1}, TypeError, r"caf\\udce9"),
            ({"dim": odd}, TypeError, "not Odd"),
            ({"out": odd}, TypeError, "not Odd"),
        ]:
            with pytest.raises(error if comm.rank else cr.Mismatch, match=message):
                comm.all_gather(x, **keywords if comm.rank else {})
        with pytest.raises(Mute if comm.rank else cr.Mismatch):
            comm.all_gather(x, splits=raising(Mute()) if comm.rank else None)
        with pytest.raises(ValueError, match="caf"):
            cr.Mesh(comm, order=NOT_UNICODE)
        with pytest.raises(TypeError, match="caf"):
            cr.Mesh(comm, **{NOT_UNICODE: 1})
        assert comm.all_reduce(x).tolist() == [2]

    run_joined(2, body)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_a_handlers_exception_comes_through_as_itself(stop):
    def handler(*_):
        raise stop

    def interrupt(*_args, **_keywords):
        signal.raise_signal(signal.SIGUSR1)

    def interrupted_in(method, base=object):
        return type("Interrupted", (base,), {method: interrupt})()

    def raising():
        raise interrupted_in("__str__", Exception)
        yield

    def interrupt_while_making_an_error(frame, event, _argument):
        if event == "call" and frame.f_code is cr.Error.__init__.__code__:
            interrupt()

    def body(world):
        signal.signal(signal.SIGUSR1, handler)
        x = np.ones(1, np.float32)
        for call in [
            lambda comm: comm.all_reduce(interrupted_in("__getattr__")),
            lambda comm: comm.all_reduce(interrupted_in("__dlpack__")),
            lambda comm: comm.all_reduce(x, "premul_sum", factor=interrupted_in("__float__")),
            lambda comm: comm.broadcast(x, interrupted_in("__index__")),
            lambda comm: comm.send(x, 0, interrupted_in("__index__")),
            lambda comm: comm.agree(interrupted_in("__bool__")),
            lambda comm: comm.barrier(interrupted_in("__getattr__")),
            lambda comm: comm.all_gather(x, splits=interrupted_in("__len__")),
            lambda comm: comm.all_gather(x, splits=interrupted_in("__iter__")),
            lambda comm: comm.all_gather(x, splits=raising()),
            lambda comm: comm.shrink(interrupted_in("__getattr__")),
            lambda comm: cr.Mesh(comm, tp=interrupted_in("__index__")),
            lambda _: cr.quantize(x, "e4m3", target=interrupted_in("__float__")),
        ]:
            with world.split(0) as comm, pytest.raises(stop):
                call(comm)
        world.close()
        sys.setprofile(interrupt_while_making_an_error)
        with pytest.raises(stop):
            world.barrier()

    run_joined(1, body)


def test_arrays_are_let_go_once_their_calls_have_ended():
    def start(call, count):
        arrays = [np.full(3, index) for index in range(count)]
        for array in arrays:
            call(array)
        return [weakref.ref(array) for array in arrays]

    def alive(references):
        return sum(reference() is not None for reference in references)

    def body(comm):
        gc.disable()
        unmatched = start(lambda out: comm.recv(out, 1 - comm.rank, 7, async_op=True), 200)
        if comm.rank == 1:
            comm.recv(np.empty(1), 0)
        dropped = start(lambda x: comm.all_reduce(x, out=x, async_op=True), 200)
        works = []
        held = start(lambda x: works.append(comm.all_reduce(x, async_op=True)), 2)
        if comm.rank == 0:
            assert alive(dropped) == 200
            comm.send(np.ones(1), 1)
        comm.barrier()
        assert [work.wait().tolist() for work in works] == [[0] * 3, [2] * 3]
        assert (alive(dropped), alive(held), alive(unmatched)) == (0, 0, 200)
        comm.barrier()
        comm.close()
        assert alive(unmatched) == 0

    run_joined(2, body)


def test_close_lets_go_of_the_mailbox():
    def body(comm):
        def mailbox():
            return []

        reference = weakref.ref(mailbox)
        cr._native.set_join_mailbox(comm, mailbox)
        del mailbox
        successor = comm.shrink()
        comm.close()
        assert reference() is not None
        successor.close()
        assert reference() is None

    run_joined(1, body)
