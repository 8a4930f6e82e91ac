"""Spreads the jobs of a test over network namespaces."""

import contextlib
import os

import pytest

from namespaces import Cluster, Unavailable
from ranks import placed_on


def missing(reason):
    """Skips the test, except in CI, which must have everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def new_cluster(size=0):
    try:
        return Cluster(size)
    except Unavailable as error:
        missing(str(error))


@contextlib.contextmanager
def layout(letters, transport="auto"):
    """A letter for each rank names its host: "aabb" is 2+2, and "abab" is interleaved."""
    names = sorted(set(letters))
    with new_cluster(len(names)) as cluster:
        hosts = [cluster.hosts[names.index(letter)] for letter in letters]
        ucx = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
        with placed_on(hosts, CLOSERANKS_TRANSPORT=transport, **ucx):
            yield hosts
