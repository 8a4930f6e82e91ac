"""comm.stats(), and the last calls that errors quote."""

import os
import time

import numpy as np
import pytest

import closeranks as cr
from ranks import FORK, run_joined


def test_stats_count_calls_bytes_and_waiting():
    def body(comm):
        assert comm.stats() == {"calls": 0, "bytes": 0, "waited": 0}
        for _ in range(100):
            comm.all_reduce(np.ones(3, np.float32))
        comm.all_gather(np.ones(5, np.int16), async_op=True).wait()
        comm.broadcast(np.ones(7, np.int8), 1)
        (comm.recv if comm.rank else comm.send)(np.ones(11), 1 - comm.rank)
        alone = comm.split(comm.rank)
        before, start = comm.stats(), time.monotonic()
        assert (before["calls"], before["bytes"]) == (104, 1200 + 10 + 7 + 88)

        if comm.rank == 0:
            work = comm.barrier(async_op=True)
            while comm.stats()["waited"] < before["waited"] + 0.1:
                with pytest.raises(cr.Timeout):
                    work.wait(0.15)
            assert comm.stats()["waited"] - before["waited"] <= time.monotonic() - start
            waited.set()
            work.wait()
        else:
            waited.wait()
            assert comm.stats() == before
            comm.barrier()
        assert alone.stats() == {"calls": 0, "bytes": 0, "waited": 0}
        comm.close()
        assert comm.stats()["calls"] == 105

    waited = FORK.Event()
    run_joined(2, body)


def test_errors_quote_the_last_calls():
    def message_of(kind, call):
        with pytest.raises(kind) as caught:
            call()
        return str(caught.value)

    def body(comm):
        other = comm.split(0)
        for count in range(1, 41):
            comm.all_reduce(np.ones(count, np.float32))
        comm.all_gather(np.ones(1 + comm.rank), splits=[1, 2])
        odd = comm.barrier if comm.rank else lambda: comm.broadcast(np.ones(2))
        assert message_of(cr.Mismatch, odd).endswith(
            "; this was collective #43, after #40 all_reduce(39 float32), "
            "#41 all_reduce(40 float32), #42 all_gather"
        )
        if comm.rank == 1:
            other.send(np.ones(2, np.int8), 0, tag=4)
            timed_out.wait()
            os._exit(0)
        other.recv(np.ones(2, np.int8), tag=4)
        assert message_of(cr.Timeout, lambda: comm.barrier(0.05)).endswith(
            "collective #44, after #41 all_reduce(40 float32), #42 all_gather, #43 (failed)"
        )
        timed_out.set()
        assert message_of(cr.RankFailure, lambda: other.recv(np.ones(3), 1)).endswith(
            "this was recv(3 float64 from rank 1, tag 0), after recv(2 int8 from rank 1, tag 4)"
        )

    timed_out = FORK.Event()
    run_joined(2, body, may_die=[1])
