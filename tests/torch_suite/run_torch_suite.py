"""Runs the distributed tests shipped inside the torch package against a CPU backend.

The last line is 'N passed, N failed, N skipped'; the exit status is 1 if anything failed or
nothing passed.

Every backend gets the same tests: those upstream enables for Gloo, plus the CPU all-to-all tests
it reserves for MPI. Ranks are forked from this process, so MODULE must not start threads on import
(otherwise pass --spawn, which is much slower).
"""

import argparse
import importlib
import importlib.util
import multiprocessing
import os
import re
import sys
import tempfile
import time
import types
import unittest
import unittest.mock

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("backend")
parser.add_argument(
    "module", nargs="?", metavar="MODULE", help="imported first, to register the backend"
)
parser.add_argument(
    "-n", "--world-size", type=int, default=3, help="subgroup tests need 3 (default)"
)
parser.add_argument("-k", default="", metavar="REGEX", help="run only matching tests")
parser.add_argument(
    "-v", "--verbose", action="store_true", help="show rank output, passes and skips"
)
parser.add_argument("--timeout", type=int, default=60, help="seconds per test")
parser.add_argument("--spawn", action="store_true", help="start each rank in a fresh interpreter")
args = parser.parse_args()

os.environ.update(
    BACKEND="gloo",  # the skip decorators read this during import; replaced below
    WORLD_SIZE=str(args.world_size),
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    DISTRIBUTED_TESTS_DEFAULT_TIMEOUT=str(args.timeout),
    TORCH_DISABLE_ADDR2LINE="1",  # symbolising every expected C++ error is slow
)
os.environ.setdefault("INIT_METHOD", "file://replaced-in-setUp")
os.environ.setdefault("OMP_NUM_THREADS", "1")

if importlib.util.find_spec("expecttest") is None:
    # torch's TestCase derives from expecttest's, but this suite uses none of its features.
    stand_in = sys.modules["expecttest"] = types.ModuleType("expecttest")
    stand_in.TestCase = unittest.TestCase
    stand_in.ACCEPT = False

import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed, common_utils  # noqa: E402

if args.module:
    importlib.import_module(args.module)

upstream_skip_if = common_utils.skip_but_pass_in_sandcastle_if
common_utils.skip_but_pass_in_sandcastle_if = lambda condition, reason: upstream_skip_if(
    condition and not reason.startswith("Only MPI supports"), reason
)
if args.world_size >= 3:
    # The subgroup tests use ranks 1 and 2, but upstream skips them below 8 ranks.
    common_distributed.skip_if_small_worldsize = lambda test: test
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

suite.BACKEND = os.environ["BACKEND"] = args.backend


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        suite.INIT_METHOD = os.environ["INIT_METHOD"]
        self._start_processes(
            multiprocessing.get_context("spawn" if args.spawn else "fork").Process
        )

    def _test_accumulate_gradients_no_sync(self, *a, **kw):
        # This helper builds its CPU model only for backend names it knows.
        with unittest.mock.patch.object(suite, "BACKEND", "gloo"):
            super()._test_accumulate_gradients_no_sync(*a, **kw)

    def _check_return_codes(self, fn, elapsed_time):
        super()._check_return_codes(fn, elapsed_time)
        # Upstream can overlook a crash in any rank but the first.
        codes = [p.exitcode for p in self.processes]
        self.assertFalse(any(codes), f"rank exit codes: {codes}")

    def tearDown(self):
        super().tearDown()
        for rank in multiprocessing.active_children():
            rank.kill()
            rank.join()


def run_one(name):
    """Return (outcome, detail), hiding the ranks' output unless verbose."""
    result = unittest.TestResult()
    saved = [os.dup(1), os.dup(2)]
    with open(os.devnull, "w") as null:
        if not args.verbose:
            os.dup2(null.fileno(), 1)
            os.dup2(null.fileno(), 2)
        try:
            Tests(name).run(result)
        finally:
            sys.stdout.flush()
            for fd, original in enumerate(saved, start=1):
                os.dup2(original, fd)
                os.close(original)
    if problems := result.errors + result.failures:
        return "failed", problems[0][1]
    if result.skipped:
        return "skipped", result.skipped[0][1]
    return "passed", ""


def main():
    if not dist.is_backend_available(args.backend):
        dist.BackendConfig(args.backend)  # triggers entry-point discovery
        if not dist.is_backend_available(args.backend):
            sys.exit(f"backend {args.backend!r} is not registered")
    counts = dict.fromkeys(("passed", "failed", "skipped"), 0)
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch
        for name in unittest.defaultTestLoader.getTestCaseNames(Tests):
            if not re.search(args.k, name):
                continue
            start = time.monotonic()
            outcome, detail = run_one(name)
            counts[outcome] += 1
            if outcome == "failed" or args.verbose:
                print(
                    f"{outcome.upper()} {name} ({time.monotonic() - start:.1f}s) {detail}",
                    flush=True,
                )
    print(", ".join(f"{n} {outcome}" for outcome, n in counts.items()))
    return int(counts["failed"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    sys.exit(main())
