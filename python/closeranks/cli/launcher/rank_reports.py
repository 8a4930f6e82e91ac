"""Hears from the ranks who was lost and who was admitted. They send from launcher_link.cpp."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_LONGEST_REPORT = 1 << 16
_MOST_REPORTS = 1024


class Loss(NamedTuple):
    members: set[int]
    evicted: bool  # from the job; else they failed a call, perhaps only by leaving a subgroup


class Admission(NamedTuple):
    rank: int  # as the launcher numbers it
    member: int


class LossReports:
    """The socket's queue is short. While it is full, ranks wait or their reports are lost."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        node, run = environment["GROUP_RANK"], environment["TORCHELASTIC_RUN_ID"]
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        # The job can do without.
        with contextlib.suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._socket.bind(f"\0closeranks/launcher/{os.geteuid()}/{node}/{run}")

    def fileno(self) -> int:
        return self._socket.fileno()

    def take(self) -> Iterator[Loss | Admission]:
        """The reports that are in the queue, earliest first."""
        room = socket.CMSG_SPACE(_CREDENTIALS.size)
        for _ in range(_MOST_REPORTS):
            try:
                text, extras, _, _ = self._socket.recvmsg(_LONGEST_REPORT, room)
            except OSError:
                return
            if not extras or _CREDENTIALS.unpack(extras[0][2])[1] != os.geteuid():
                continue
            numbers = [int(word) for word in text.split() if word.isdigit() and len(word) < 10]
            if not text.startswith(b"joined"):
                yield Loss(set(numbers), text.startswith(b"evicted"))
            elif len(numbers) == 2:
                yield Admission(*numbers)
