"""This process's resident memory, as the kernel counts it."""

import re
from pathlib import Path


def memory_mib(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
