"""Prepares a rank's environment for the accelerators of its host."""

import numbers
import os
import sys
import warnings
from collections.abc import Mapping

from closeranks import _native

# Where /sys, /proc and /dev are. Tests point it at a made-up host.
ROOT = "/"
# For our own jobs that use no accelerator, whatever the host has.
CPUS_ONLY = {"CLOSERANKS_ACCELERATOR": "none"}


def bootstrap(
    local_rank: int | None = None, local_size: int | None = None, *, apply: bool = True
) -> dict[str, str]:
    """Set the variables that this rank's accelerator runtime needs, and return those that it set.

    Call it before the first use of a device; `closeranks run` and `closeranks.ray` do so
    themselves. `local_rank` and `local_size` place the rank among those of its host, and default
    to what the launcher says. With `apply=False` it only returns what it would set.

    It overrides no variable, so a second call returns nothing, as does any call on a host without
    accelerators. Raises `ValueError` if the ranks do not fit the chips, and warns if the runtime
    has started already.
    """
    for name, value in (("local_rank", local_rank), ("local_size", local_size)):
        if not isinstance(value, numbers.Integral | None):
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return prepare(_native.Origin.rank, local_rank, local_size, apply=apply)


def prepare(
    origin: _native.Origin,
    local_rank: int | None,
    local_size: int | None,
    hosts: int = 1,
    *,
    apply: bool = True,
) -> dict[str, str]:
    host = look_at_host(os.environ)
    changes, _, remarks = host.plan(origin, local_rank, local_size, hosts)
    if apply and changes and host.runtime_has_started():
        remarks.append(
            f"the {host.chosen()} runtime has started already and may ignore "
            f"{', '.join(changes)}; bootstrap before the first use of a device"
        )
    if apply:
        os.environ.update(changes)
    for remark in remarks:
        warnings.warn(f"closeranks: {remark}", RuntimeWarning, stacklevel=3)
    return changes


def look_at_host(environment: Mapping[str, str]) -> _native.AcceleratorHost:
    variables = [(os.fsencode(name), os.fsencode(value)) for name, value in environment.items()]
    folders = [os.fsencode(folder) for folder in sys.path if isinstance(folder, str)]
    return _native.AcceleratorHost(variables, folders, ROOT)
