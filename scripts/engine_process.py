"""A serving engine's program, run on one of the hosts of namespaces.py."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping

from namespaces import Host


class EngineProcess(contextlib.AbstractContextManager["EngineProcess"]):
    """Leaving the block kills the program and its children."""

    def __init__(self, host: Host, *words: object, variables: Mapping[str, str] = {}) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in __exit__)
        self.process = subprocess.Popen(
            host.command(*words),
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            # A session of its own would get its own share of the CPUs, whatever its priority.
            process_group=0,
        )

    @property
    def output(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_for(self, condition: Callable[[], object], seconds: float = 600) -> None:
        """Raises, with the program's output, if the program ends or the time runs out first."""
        deadline = time.monotonic() + seconds
        while True:
            hopeless = self.process.poll() is not None or time.monotonic() > deadline
            if condition():
                return
            if hopeless:
                raise RuntimeError(f"gave up on {self.process.args!r}:\n{self.output[-20000:]}")
            time.sleep(0.02)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()
