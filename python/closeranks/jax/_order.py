"""Keeps program order between the jitted functions that JAX runs in the background and all else.

JAX orders only the jitted functions of one thread, by that thread's token.
"""

import contextlib
import threading
import time
import weakref
from typing import Any, NamedTuple

from jax._src.interpreters import pxla

from closeranks import _native
from closeranks._native import Communicator
from closeranks.jax import _failures
from closeranks.jax._call import EFFECT
from closeranks.jax._inline import run_inline

_SECONDS_BETWEEN_LOOKS = 0.01

_numbers: weakref.WeakKeyDictionary[Communicator, int] = weakref.WeakKeyDictionary()
# For each communicator's number, the token of the last program that the main thread ran on it.
_latest: dict[int, Any] = {}


class Uses(NamedTuple):
    """Kept with a compiled program, for each communicator on which it makes calls."""

    communicator: int


def number_of(comm: Communicator) -> int:
    """The name of `comm` in compiled programs."""
    if comm not in _numbers:
        _failures.forget_outdated_failure()
        number = _numbers[comm] = _native.serial_number(comm)
        spare_handle = _native.with_context(comm, "")
        weakref.finalize(comm, _outlive_programs, spare_handle, number).atexit = False
    return _numbers[comm]


def keep_program_order() -> None:
    _order_programs()
    _keep_tokens_of_compiled_functions()
    _native.xla_set_waiter(_wait_before_method)


def _order_programs() -> None:
    """Only the main thread runs ahead of its calls. Others could take all of XLA's threads."""
    program_type: Any = pxla.ExecuteReplicated
    execute, add_tokens = program_type.__call__, program_type._add_tokens_to_inputs

    def execute_in_order(program: Any, *args: Any) -> Any:
        if EFFECT not in program.ordered_effects:
            return execute(program, *args)
        numbers = {kept.communicator for kept in program.keepalive if isinstance(kept, Uses)}
        if _on_main_thread():
            results = execute(program, *args)
            _latest.update(dict.fromkeys(numbers, _failures.tokens.current_tokens[EFFECT]))
            return results
        for number in numbers:
            _follow_main_thread(number)
        _native.xla_share_threads()
        results = run_inline(lambda: execute(program, *args))
        _wait_quietly(_failures.tokens.current_tokens[EFFECT])
        return results

    def add_tokens_and_wait(program: Any, buffers: Any) -> Any:
        buffers = add_tokens(program, buffers)
        if EFFECT in program.ordered_effects and not _on_main_thread():
            for buffer in buffers:
                _wait_quietly(buffer)
        return buffers

    program_type.__call__ = execute_in_order
    program_type._add_tokens_to_inputs = add_tokens_and_wait


def _keep_tokens_of_compiled_functions() -> None:
    """JAX would run the result of `lower().compile()` on its fast path, which passes no token."""
    executable_type: Any = pxla.MeshExecutable
    create = executable_type.create_cpp_call

    def create_unless_ours(executable: Any, *args: Any) -> Any:
        ours = EFFECT in getattr(executable.unsafe_call, "ordered_effects", ())
        return None if ours else create(executable, *args)

    executable_type.create_cpp_call = create_unless_ours


def _wait_before_method(number: int, raises: bool) -> None:
    if number in _latest:
        _follow_main_thread(number)
    if EFFECT in _failures.tokens.current_tokens:
        _failures.await_calls(raises)


def _follow_main_thread(number: int) -> None:
    # A thread that Python did not start may be XLA's, in a callback of the very program.
    if _on_main_thread() or isinstance(threading.current_thread(), threading._DummyThread):
        return
    if (token := _latest.get(number)) is not None:
        _wait_quietly(token)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _wait_quietly(value: Any) -> None:
    # A failure stays in the value, for whoever reads it.
    with contextlib.suppress(Exception):
        value.block_until_ready()


def _outlive_programs(handle: Communicator, number: int) -> None:
    """Holds `handle` while a program needs it, since dropping a communicator never blocks."""

    def is_needed() -> bool:
        return (token := _latest.get(number)) is not None and not token._buf.is_ready()

    def hold(_handle: Communicator) -> None:
        # Python could not end a daemon thread that waited inside XLA.
        while is_needed():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        _latest.pop(number, None)

    if is_needed():
        threading.Thread(target=hold, args=(handle,), daemon=True).start()
    else:
        hold(handle)
