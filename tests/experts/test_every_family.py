"""Every family of the installed transformers that uses its experts interface."""

import pytest

from moe_models import all_families, check_family


def test_the_families_are_found():
    assert len(all_families()) >= 50


@pytest.mark.parametrize("family", all_families())
def test_a_family_matches_one_process(family, tmp_path):
    check_family(family, tmp_path)
