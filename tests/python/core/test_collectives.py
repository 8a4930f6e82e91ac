"""Every collective against the oracle, bit for bit."""

import os

import numpy as np
import pytest

import cases
import closeranks as cr
import oracle
from closeranks import _native
from layouts import Dlpack
from ranks import run_joined, run_ranks

SIZES = range(1, 10)


def check_on(size, some_cases):
    listed = list(some_cases)
    run_joined(size, lambda comm: cases.check(comm, listed), timeout=120)


def test_the_oracle_builds_the_tree_of_the_design():
    assert oracle.tree("({}+{})".format, "abc") == "((a+b)+c)"
    assert oracle.tree("({}+{})".format, "abcdef") == "(((a+b)+(c+d))+(e+f))"


@pytest.mark.parametrize("size", SIZES)
def test_random_calls(size):
    check_on(size, cases.random_cases(size, 320, most_bytes=2**17 // size))


@pytest.mark.parametrize("size", SIZES)
def test_every_dtype_and_op_on_every_instruction_set(size):
    listed = list(cases.kernel_cases(size))

    def body(rank):
        for isa in _native.supported_isas():
            os.environ["CLOSERANKS_ISA"] = isa
            with cr.init() as comm:
                cases.check(comm, listed)

    run_ranks(size, body, timeout=120)


@pytest.mark.parametrize("size", [2, 3, 4, 7])
def test_sizes_round_powers_of_two(size):
    check_on(size, cases.boundary_cases(size, 2**20))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_dtype_in_several_pieces(size):
    def large_cases():
        for index, (dtype, ops) in enumerate(oracle.OPS.items()):
            collective, op = cases.REDUCTIONS[index % 3], ops[(index + size) % len(ops)]
            count = (2**18 if collective == "reduce_scatter" else 2**20) // dtype.itemsize + 5
            yield cases.make_case(f"large/{size}/{dtype}", size, collective, dtype, count, op)
        for collective in cases.MOVEMENTS:
            for dtype in map(np.dtype, ["S3", "V200", "V300000"]):
                count = 2**19 // dtype.itemsize + 1
                yield cases.make_case(f"large/{collective}/{dtype}", size, collective, dtype, count)

    check_on(size, large_cases())


@pytest.mark.parametrize("size", [1, 3])
def test_dlpack_objects(size):
    check_on(size, cases.random_cases(size, 240, kind=Dlpack, most_bytes=2**14))


def test_ranks_on_different_instruction_sets_get_the_same_bits():
    listed, isas = list(cases.kernel_cases(3)), _native.supported_isas()

    def body(rank):
        os.environ["CLOSERANKS_ISA"] = isas[rank % len(isas)]
        cases.check(cr.init(), listed)

    run_ranks(3, body)


def test_64_ranks():
    check_on(64, cases.random_cases(64, 24, most_bytes=2**11))


def test_inputs_may_be_read_only_expanded_or_scalars():
    def body(comm):
        row = np.arange(5.0) + 10 * comm.rank
        total = comm.all_reduce(np.broadcast_to(row, (4, 5)))
        assert total.tolist() == [[10, 12, 14, 16, 18]] * 4
        assert comm.all_reduce(np.float32(comm.rank + 1)) == 3
        assert comm.all_gather(np.int16(comm.rank)).tolist() == [0, 1]

    run_joined(2, body)


def test_more_than_2_to_the_31_elements():
    # A prime period shows any block that lands in the wrong place.
    period, rows = 1_000_003, 2148
    patterns = np.random.default_rng(0).integers(0, 256, (2, period), np.uint8)
    assert period * rows > 2**31

    def body(comm):
        table = np.tile(patterns[comm.rank], (rows, 1))
        x = table.reshape(-1)

        def assert_rows_are(pattern):
            assert all(np.array_equal(row, pattern) for row in table)

        comm.all_reduce(x, out=x)
        assert_rows_are(patterns[0] + patterns[1])
        if comm.rank == 0:
            table[:] = patterns[0]
            comm.send(x, 1)
        else:
            comm.recv(x, 0)
            assert_rows_are(patterns[0])
            table[:] = patterns[1]
        comm.broadcast(x, root=1, out=x)
        assert_rows_are(patterns[1])

    run_joined(2, body, timeout=200)
