"""Communicators over Ray actors, with no address to configure.

closeranks.ray.join(actors)            # in the driver
comm = closeranks.ray.communicator()   # then in any method of those actors
comm = closeranks.ray.rejoin()         # in one that has restarted
"""

from closeranks.ray._actor import communicator, rejoin
from closeranks.ray._driver import join, spawn
from closeranks.ray._nodes import count_nodes

__all__ = ["communicator", "count_nodes", "join", "rejoin", "spawn"]
