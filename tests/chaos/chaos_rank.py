"""A rank under chaos: it makes random calls, shrinks after a failure, and grows when it can."""

import ctypes
import gc
import mmap
import os
import random
import signal
import time
import traceback
import zlib
from pathlib import Path

import closeranks as cr
from chaos_calls import FAILED, GOOD, MISMATCH, Arena, bytes_in_epoch, plan_step
from ranks import FOREVER

BETWEEN_CALLS, IN_CALL, IN_SHRINK, IN_GROW = range(4)
ACTIVITIES = ("between calls", "in a call", "in shrink", "in grow")

_LIBC = ctypes.CDLL(None)
_SET_PARENT_DEATH_SIGNAL = 1


class SharedState(ctypes.Structure):
    """Shared with the parent, which can thus read what a rank was doing when it was hit."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("activity", "epoch", "committed", "good_steps", "rest_after")
    ]

    @classmethod
    def shared(cls):
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


class _HeapInfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def count_shared_mappings(pid):
    return Path(f"/proc/{pid}/maps").read_text().count(" rw-s ")


def resources():
    gc.collect()
    _LIBC.mallinfo2.restype = _HeapInfo
    heap = _LIBC.mallinfo2().fields
    mapped, in_use = heap[4], heap[7]
    status = Path("/proc/self/status").read_text()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")) - 1,  # One is the listing's own.
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": count_shared_mappings(os.getpid()),
        "heap bytes": mapped + in_use,
        "resident bytes": 1024 * int(status.partition("RssAnon:")[2].split()[0]),
    }


class Rank:
    def __init__(self, seed, full_size, state, pipe):
        self._seed, self._full_size, self._state, self._pipe = seed, full_size, state, pipe
        self._arena = Arena()

    def live(self):
        """Never returns: the parent ends it, so that an evicted rank lingers as it might."""
        _LIBC.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        gc.freeze()
        try:
            comm = cr.init(timeout=FOREVER)
            while True:
                comm = self._serve_epoch(comm)
        except cr.Evicted as error:
            self._tell("evicted", str(error))
        except BaseException:
            self._tell("defect", "crash", traceback.format_exc())
        while True:
            signal.pause()

    def _tell(self, *event):
        self._pipe.send(event)

    def _serve_epoch(self, comm):
        self._state.committed = self._state.good_steps = 0
        self._state.epoch = comm.epoch
        self._digest, self._error, self._calls = 0, None, []
        full = comm.size == self._full_size
        self._tell("entered", comm.epoch, comm.members, comm.rank, resources() if full else None)
        rng = random.Random(f"{self._seed}/{comm.epoch}/calls")
        size = bytes_in_epoch(self._seed, comm.epoch)
        successor = comm
        while successor is comm:
            while 0 < self._state.rest_after <= self._state.good_steps:
                time.sleep(0.002)
            self._step(*plan_step(rng, comm, self._arena, size))
            if not self._error and not full and comm.elastic:
                self._state.activity = IN_GROW
                outcome, grown = self._attempt(comm.grow)
                self._record(outcome)
                successor = grown or comm
            if self._error:
                successor = self._shrink(comm)
            self._state.activity = BETWEEN_CALLS
        self._tell("left", comm.epoch, self._state.committed, self._digest)
        return successor

    def _shrink(self, comm):
        self._state.activity = IN_SHRINK
        try:
            return comm.shrink()
        finally:
            # Nothing may be written after a call has ended.
            self._check(self._calls)

    def _attempt(self, function, *arguments):
        try:
            return GOOD, function(*arguments)
        except cr.Mismatch:
            return MISMATCH, None
        except cr.Error as error:
            if not self._error:
                self._error = True
                self._tell("raised", type(error), error.members, str(error))
            return FAILED, None

    def _record(self, outcome):
        self._digest = zlib.crc32(outcome.encode(), self._digest)
        self._state.committed += outcome != FAILED

    def _step(self, calls, async_op):
        self._state.activity = IN_CALL
        works = []
        for call in calls:
            call.outcome, work = self._attempt(call.start, async_op)
            works.append(work)
            if not async_op:
                self._record(call.outcome)
        for call, work in zip(calls, works, strict=True) if async_op else ():
            if work is not None:
                call.outcome, _ = self._attempt(work.wait)
            self._record(call.outcome)
        self._state.activity = BETWEEN_CALLS

        begun = [call.take_outcome() for call in calls]
        self._calls = self._check(calls)
        failed = [call for call in calls if call.outcome == FAILED]
        if not failed:
            self._state.good_steps += 1
            return
        first = failed[0]
        traits = {
            first.name: True,
            "blocking": not async_op,
            "asynchronous": async_op,
            "several in flight": async_op and len(failed) > 1,
            "in place": first.in_place,
            "mismatched": first.mismatched,
            "output begun": any(begun),
        }
        self._tell("hit", self._state.epoch, {trait for trait, has in traits.items() if has})

    def _check(self, calls):
        """Returns those that are sound."""
        defects = {call: call.defect() for call in calls}
        for call, defect in defects.items():
            if defect:
                self._tell("defect", defect, f"{call}, outcome {call.outcome}")
        return [call for call in calls if not defects[call]]
