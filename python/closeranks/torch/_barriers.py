"""Barriers whose errors use Gloo's words, which programs and torch's own tests look for."""

from datetime import timedelta

from closeranks._errors import Error, RankFailure, Timeout
from closeranks._native import Communicator


def _milliseconds(timeout: timedelta) -> int:
    return timeout // timedelta(milliseconds=1)


def barrier(communicator: Communicator, timeout: timedelta) -> None:
    try:
        communicator.barrier(timeout)
    except Timeout as error:
        message = f"{error}. Timed out waiting {_milliseconds(timeout)}ms for the barrier"
        raise Timeout(message, error.members) from None


def monitored_barrier(communicator: Communicator, timeout: timedelta, name_all: bool) -> None:
    try:
        communicator.barrier(timeout)
    except (Timeout, RankFailure) as error:
        summary = _summarise(communicator, error, timeout, name_all)
        raise type(error)(f"{summary} ({error})", error.members) from None


def _summarise(communicator: Communicator, error: Error, timeout: timedelta, name_all: bool) -> str:
    if communicator.rank != 0:
        return (
            f"Rank {communicator.rank} successfully reached monitoredBarrier, but received errors "
            "while waiting for send/recv from rank 0"
        )
    if not timeout:
        return "Rank 0 timed out in monitoredBarrier after 0 ms"
    absent = [str(communicator.members.index(member)) for member in error.members]
    who = f"Ranks {', '.join(absent)}" if name_all else f"Rank {absent[0]}"
    return f"{who} failed to pass monitoredBarrier in {_milliseconds(timeout)} ms"
