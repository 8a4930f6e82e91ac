"""closeranks.jax. JAX's threads must not start in the test process, which forks ranks."""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jax_settings import quick_jax
from launching import Launcher
from ranks import run_program

JAXLIB = importlib.util.find_spec("jaxlib")
pytestmark = pytest.mark.skipif(JAXLIB is None, reason="needs JAX")

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def test_our_declarations_match_the_header_of_jaxlib():
    folders = [Path(JAXLIB.origin).parent / "include", ROOT / "python/native"]
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-fsyntax-only", "-xc++"]
    includes = [f"-isystem{folder}" for folder in folders]
    subprocess.run([*compiler, *includes, HERE / "xla_abi_check.hpp"], check=True)


@pytest.mark.parametrize(
    "jobs",
    [
        "jax_calls_values.py",
        "jax_calls_failures.py",
        "jax_calls_order.py",
        "jax_random_programs.py",
    ],
)
def test_jobs(jobs, tmp_path):
    with Launcher(tmp_path) as launcher:
        launch = launcher.start([sys.executable, HERE / jobs], env=quick_jax())
        assert launch.finish(200) == 0, launch.output


def test_the_interpreter_exits_with_a_call_pending_or_failed():
    program = """
        import contextlib, sys
        import jax
        import closeranks as cr

        comm = cr.init(timeout=3600)
        other = comm.split(0)
        large = jax.numpy.ones((64, 64))
        call = jax.jit(lambda x: cr.jax.all_reduce(x @ x, comm))
        if comm.rank == 0:
            sys.excepthook = lambda *_: print("gave up")
            call(large)
            raise RuntimeError
        with contextlib.suppress(cr.RankFailure):
            other.barrier()
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            call(large).block_until_ready()
    """
    outputs = run_program(2, program, env=quick_jax(), exit_codes=[1, 0], timeout=120)
    assert outputs[0] == "gave up\n"
    assert "the last JAX collective failed: rank 0 was interrupted" in outputs[1]
    assert "Traceback" not in outputs[1]
