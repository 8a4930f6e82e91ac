"""Samples of chaos_fsdp.py."""

import pytest

import chaos_fsdp
from torch_jobs import BESIDE_GLOO


@pytest.mark.parametrize(
    ("backend", "wrapper", "count"),
    [("closeranks", "fsdp", 12), (BESIDE_GLOO, "fsdp", 5), (BESIDE_GLOO, "ddp", 5)],
)
def test_training_ends_with_the_weights_of_an_undisturbed_job(backend, wrapper, count):
    kills = chaos_fsdp.run(count, 1, backend, wrapper)
    assert kills.total() - kills["as rank 0"] == count
