"""Runs a compiled program on the calling thread, and not on one of XLA's.

XLA has one thread per core for running programs, and a program keeps its thread while it waits for
peers. It has no option against that, but runs a program on the caller's thread if its inputs are
ready and it holds a host callback or is started from one.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

_thread = threading.local()
# XLA admits 32 unfinished programs, and each thread here needs two.
_places = threading.Semaphore(15)


def run_inline(execute: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()
    _thread.job = execute, outcome
    # If this thread has programs under way, the first callback runs after them, on another thread.
    with _places:
        for _ in range(2):
            if not outcome.done():
                _program_that_calls_back()().block_until_ready()
    _run_job()
    return outcome.result()


@functools.cache
def _program_that_calls_back() -> Any:
    program = jax.jit(lambda: jax.pure_callback(_run_job, np.False_))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return program.lower().compile()


def _run_job() -> np.bool_:
    if job := vars(_thread).pop("job", None):
        execute, outcome = job
        try:
            outcome.set_result(execute())
        except BaseException as error:
            outcome.set_exception(error)
    return np.False_
