"""Settings as people type them."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import closeranks as cr
from ranks import run_program, run_ranks

NAMES = (
    "ACCELERATOR ELASTIC ENCRYPT HEARTBEAT INTERFACE ISA JOB JOIN LOG PORTS REPLACE_GLOO STORE "
    "THREADS TRANSPORT"
)


def init_with(**settings):
    before = dict(os.environ)
    os.environ.update({f"CLOSERANKS_{name}": value for name, value in settings.items()})
    try:
        return cr.init(timeout=20)
    finally:
        os.environ.clear()
        os.environ.update(before)


def test_case_spaces_and_blanks_do_not_matter(tmp_path):
    def body(rank):
        for blank in ("", " \t"):
            assert not init_with(**dict.fromkeys(NAMES.split(), blank)).elastic
        for text in ("1", "TRUE", " Yes ", "on\r"):
            assert init_with(ELASTIC=text).elastic
        for text in ("0", "False", " NO", "Off\n"):
            assert not init_with(ELASTIC=text).elastic
        init_with(ISA=" Portable", TRANSPORT="SHM + TCP", STORE=f" FILE://{tmp_path}/Case ")
        init_with(ACCELERATOR=" None", THREADS="AUTO ")

    run_ranks(1, body)


def test_a_bad_choice_is_named_beside_the_good_ones():
    def body(rank):
        for name, texts, choices in [
            ("ACCELERATOR", ["cuda", "0"], "tpu, ascend, nvidia, amd, auto, none"),
            ("ELASTIC", ["2", "y"], "0, 1, false, true, no, yes, off, on"),
            ("THREADS", ["0", "9", "-1", "2.0", "all"], "auto, 1, 2, 3, 4, 5, 6, 7, 8"),
        ]:
            for text in texts:
                with pytest.raises(ValueError) as caught:
                    init_with(**{name: text})
                assert str(caught.value) == f"CLOSERANKS_{name} is '{text}'; choose from {choices}"

    run_ranks(1, body)


def test_a_rank_uses_as_many_threads_as_it_is_told():
    def body(rank):
        comm = init_with(THREADS=["1", " 3"][rank])
        x = np.arange(1 << 21)
        before = set(os.listdir("/proc/self/task"))
        assert (comm.all_reduce(x + rank) == 2 * x + 1).all()
        return 1 + len(set(os.listdir("/proc/self/task")) - before)

    assert run_ranks(2, body) == [1, 3]


def test_a_time_takes_a_unit():
    """The range, from 0.2 s to 24 h, shows what each is worth."""

    def body(rank):
        inside = "10|10s|10 S|.5s|500ms|200 MS|86400000ms|1440m|1440 min|0.01 minutes|24h|1 Hour"
        for text in inside.split("|"):
            init_with(HEARTBEAT=text)
        outside = "199ms|86401s|1441min|24.1h|0|-5s|s|ten|1,5|1 0|10 s s|1m30s|inf|'10'"
        for text in outside.split("|"):
            with pytest.raises(ValueError, match=r"HEARTBEAT is .* such as 10s") as caught:
                init_with(HEARTBEAT=text)
            assert f"'{text}'" in str(caught.value)

    run_ranks(1, body)


def test_ports_are_numbers_and_ranges():
    def body(rank):
        for text in ("20000", " 20000 - 20100 ", "20000:20100", "1-65535, 7,5-9"):
            init_with(PORTS=text)
        for text in ("0", "0-9", "9-8", "65536", "-5", "5-", "1-2-3", "1,,2", "1 2", "http"):
            with pytest.raises(ValueError, match=f"PORTS is '{text}'.* such as 20000-20100"):
                init_with(PORTS=text)

    run_ranks(1, body)


def test_a_store_keeps_the_case_of_its_path(tmp_path):
    run_ranks(2, lambda rank: init_with(STORE=f" FILE://{tmp_path}/Mixed ").barrier())
    assert [path.name for path in tmp_path.iterdir()] == ["Mixed"]


def test_a_name_in_lower_case_warns_and_lists_the_documented_settings():
    program = "import closeranks as cr; assert not cr.init().elastic"
    (output,) = run_program(1, program, env={"closeranks_elastic": "1"})
    assert "unknown setting closeranks_elastic" in output
    page = (Path(__file__).parents[3] / "docs/settings.md").read_text()
    documented = re.findall(r"^\| `CLOSERANKS_(\w+)`", page, re.MULTILINE)
    assert sorted(documented) == re.findall(r"CLOSERANKS_(\w+)", output) == NAMES.split()
