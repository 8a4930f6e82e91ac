"""A seeded sample of what `make chaos` does at length, and proof that its checks can fail."""

import mmap
import os

import pytest

import chaos_rank
import closeranks as cr
from chaos import run_job
from soak import run_soak


def kinds_of_defect(job):
    return {kind for kind, _ in job.defects}


@pytest.mark.parametrize(("seed", "count"), [(0, 24), (1, 10), (2, 10), (9, 4)])
def test_kills(seed, count):
    job = run_job("kills", seed, count)
    assert job.defects == []
    assert job.tally["kills"] == count
    assert job.tally["killed in a call"] > 0


@pytest.mark.parametrize("seed", [0, 2])
def test_freezes(seed):
    job = run_job("freezes", seed, 3)
    assert job.defects == []
    assert job.tally["woken after eviction: some evicted"] > 0


def test_a_job_that_is_not_elastic_fails_the_checks():
    jobs = (run_job("kills", seed, 1, elastic=False) for seed in range(200))
    assert any(kinds_of_defect(job) & {"changed input", "split outcome"} for job in jobs)


def test_a_planted_leak_is_found(monkeypatch):
    def leaky_shrink(self, comm):
        os.dup(0)
        return shrink(self, comm)

    shrink = chaos_rank.Rank._shrink
    monkeypatch.setattr(chaos_rank.Rank, "_shrink", leaky_shrink)
    assert kinds_of_defect(run_job("kills", 3, 26)) == {"leak"}


def test_the_soak_finds_planted_leaks(monkeypatch):
    def leaky_shrink(self, comm):
        kept.append(mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        os.dup(0)
        return shrink(self, comm)

    shrink, kept = chaos_rank.Rank._shrink, []
    monkeypatch.setattr(chaos_rank.Rank, "_shrink", leaky_shrink)
    job, _ = run_soak(0, 0, "aaa", "auto", warm_up=0)
    assert kinds_of_defect(job) == {"leak"}
    assert {"descriptors", "resident"} <= {detail.split()[0] for _, detail in job.defects}


def test_a_planted_wrong_value_is_found(monkeypatch):
    def all_reduce_by_max(self, x, **options):
        return all_reduce(self, x, "max", **options)

    all_reduce = cr.Communicator.all_reduce
    monkeypatch.setattr(cr.Communicator, "all_reduce", all_reduce_by_max)
    assert kinds_of_defect(run_job("kills", 3, 20, until={"wrong value"})) == {"wrong value"}
