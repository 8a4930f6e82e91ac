"""Hears from the ranks whose loss failed their calls. They send from launcher_link.cpp."""

import contextlib
import os
import socket
import struct
from collections.abc import Mapping

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_LONGEST_REPORT = 1 << 16
_MOST_REPORTS = 64


class LossReports:
    """The reports wait in the socket's queue. When it is full, the earliest are those kept."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        node, run = environment["GROUP_RANK"], environment["TORCHELASTIC_RUN_ID"]
        self._reports: list[set[int]] = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        # The job can do without.
        with contextlib.suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._socket.bind(f"\0closeranks/launcher/{os.geteuid()}/{node}/{run}")

    def so_far(self) -> list[set[int]]:
        """The ranks that each report names, earliest report first."""
        room = socket.CMSG_SPACE(_CREDENTIALS.size)
        with contextlib.suppress(OSError):
            for _ in range(_MOST_REPORTS):
                text, extras, _, _ = self._socket.recvmsg(_LONGEST_REPORT, room)
                if extras and _CREDENTIALS.unpack(extras[0][2])[1] == os.geteuid():
                    words = text.split()
                    self._reports.append({int(w) for w in words if w.isdigit() and len(w) < 10})
        return self._reports
