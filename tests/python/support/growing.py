"""Runs a job that newcomers join."""

import os

import closeranks as cr
from ranks import run_ranks

LIMIT = 20


def run_growing(founders, newcomers, founder, newcomer, *, hosts=None, **options):
    """Calls founder(comm) in the first processes, and newcomer(index) in the rest."""

    def body(rank):
        if rank < founders:
            neighbours = hosts[:founders].count(hosts[rank]) if hosts else founders
            os.environ.update(WORLD_SIZE=str(founders), LOCAL_WORLD_SIZE=str(neighbours))
            return founder(cr.init(timeout=LIMIT, elastic=True))
        for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        os.environ["CLOSERANKS_JOIN"] = "1"
        return newcomer(rank - founders)

    return run_ranks(founders + newcomers, body, timeout=LIMIT + 10, **options)
