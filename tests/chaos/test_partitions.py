"""Hosts that nftables cuts off from each other. If that lasts, only one side goes on."""

import pytest

from chaos import run_job
from clusters import missing
from namespaces import Host, Unavailable
from network_faults import RESET


@pytest.fixture(autouse=True, scope="module")
def nftables():
    try:
        host = Host()
        try:
            host.run("nft list ruleset")
        finally:
            host.close()
    except (Unavailable, FileNotFoundError, RuntimeError) as error:
        missing(f"partitions need root and nftables: {error}")


@pytest.mark.parametrize(
    ("seed", "traits"),
    [(10, ["a tie", "one-way", "two-way"]), (6, ["one-way", "two-way"])],
    ids=["two against two", "five hosts"],
)
def test_only_the_side_with_the_quorum_goes_on(seed, traits):
    job = run_job("partitions", seed, 3)
    assert job.defects == []
    assert job.tally["healed after eviction: some evicted"] > 0
    assert all(job.tally[f"partition: {trait}"] > 0 for trait in traits)


def test_firewalls_that_reject_never_leave_two_jobs():
    job = run_job("cuts", 7, 1)
    assert job.defects == []
    assert job.tally[f"cut: {RESET}"] == 1


@pytest.mark.parametrize("seed", [0, 1])
def test_a_brief_fault_of_the_network_costs_only_time(seed):
    job = run_job("outages", seed, 3)
    assert job.defects == []
    assert job.tally["outages"] > 0
