"""Turns the errors that XLA reports back into the library's, and lets the program go on.

JAX orders calls by a token that each program takes from the one before. A program that fails
leaves its error in the token, and so fails all later ones, until the token is thrown away.
"""

import atexit
import contextlib
import functools
import re
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from jax._src import dispatch

from closeranks import _errors, _native
from closeranks.jax._call import EFFECT

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

tokens: Any = dispatch.runtime_tokens
_REPORT = re.compile(
    r"closeranks: (?P<text>.*) "
    r"\((?P<type>\w+), members \[(?P<members>[\d, ]*)\], communicator (?P<number>\d+)\)",
    re.DOTALL,
)
_BAD_ARGUMENTS = {"TypeError": TypeError, "ValueError": ValueError}


class _Failure(NamedTuple):
    error: Exception
    communicator: int


def checked(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wrap `function`, which is jitted or calls jitted functions, to wait for its collectives.

    If one fails, the wrapper raises RankFailure, Timeout and so on, as the Communicator would,
    and later calls can work again. Ctrl-C ends the wait and breaks the communicator.
    """

    @functools.wraps(function, updated=())
    def wait_and_raise(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            result = function(*args, **kwargs)
            tokens.block_until_ready()
            return result
        except Exception as error:
            _discard_tokens()
            failure = _failure_in(error)
            if failure is None:
                raise
            raise failure.error from None
        except BaseException:
            _interrupt()
            raise

    return wait_and_raise


def await_calls(raises: bool) -> None:
    """Wait for this thread's jitted calls, and if `raises`, raise a failure that still matters."""
    token = tokens.current_tokens[EFFECT]
    try:
        token.block_until_ready()
        tokens.current_tokens.pop(EFFECT, None)
    except BaseException as error:
        if not (isinstance(error, Exception) and token._buf.is_ready()):
            _interrupt()
            raise
        if not raises:
            return
        _discard_tokens()
        failure = _failure_in(error)
        if failure is None:
            raise
        if _native.xla_is_open(failure.communicator):
            raise failure.error from None


def forget_outdated_failure() -> None:
    """For a program that has caught JAX's own error and shrunk, without `checked`."""
    failure = _await_failure()
    if failure is not None and not _native.xla_is_open(failure.communicator):
        _discard_tokens()


def _failure_in(error: Exception) -> _Failure | None:
    # Newer JAX raises a group of exceptions if several programs have failed.
    report = next(filter(None, map(_REPORT.search, map(str, _parts_of(error)))), None)
    if report is None:
        return None
    kind, text, number = report["type"], report["text"], int(report["number"])
    if kind in _BAD_ARGUMENTS:
        return _Failure(_BAD_ARGUMENTS[kind](text), number)
    members = map(int, re.findall(r"\d+", report["members"]))
    return _Failure(getattr(_errors, kind)(text, members), number)


def _parts_of(error: Exception) -> Sequence[BaseException]:
    return getattr(error, "exceptions", [error])


def _await_failure() -> _Failure | None:
    try:
        tokens.block_until_ready()
    except Exception as error:
        return _failure_in(error)
    return None


def _discard_tokens() -> None:
    # A failed program has spoilt the tokens of its other effects too, such as ordered printing.
    for token in tokens.current_tokens.values():
        with contextlib.suppress(Exception):
            token.block_until_ready()
    tokens.clear()


def _interrupt() -> None:
    # XLA's threads see no signals, and the program may not have reached its next call yet.
    while not all(token._buf.is_ready() for token in tokens.current_tokens.values()):
        _native.xla_interrupt()
        time.sleep(0.005)
    _discard_tokens()


# This runs before JAX's own hook, which would wait out the timeout or print a traceback.
@atexit.register
def _settle_at_exit() -> None:
    if hasattr(sys, "last_value"):
        _interrupt()
    elif (failure := _await_failure()) is not None:
        _discard_tokens()
        warnings.warn(f"the last JAX collective failed: {failure.error}", stacklevel=1)
