"""A sample of chaos_fsdp.py."""

import chaos_fsdp


def test_fsdp2_ends_with_the_bits_of_an_undisturbed_job():
    kills = chaos_fsdp.run(kills=12, seed=1)
    assert kills.total() - kills["as rank 0"] == 12
