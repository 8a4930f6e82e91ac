"""`closeranks bench` and `make bench`: what they print and refuse, not how fast anything is."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from closeranks.cli import main
from closeranks.cli.bench.cases import COLLECTIVES, DTYPES, Case, list_cases, parse_size
from closeranks.cli.bench.data import Trial
from clusters import layout
from ranks import run_ranks

BUS_FACTORS_AT_3_RANKS = {
    **dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"), 2 / 3),
    "all_reduce": 4 / 3,
    "broadcast": 1,
    "reduce": 1,
}
NUMPY_ONLY = "import sys; sys.modules['torch'] = sys.modules['ml_dtypes'] = None"
# Spoils the last element of float32 sums, on one rank only.
FAULTY_LIBRARY = """
import closeranks

class Faulty:
    def __init__(self, comm):
        self.comm = comm

    def __getattr__(self, name):
        return getattr(self.comm, name)

    def all_reduce(self, *args, **kwargs):
        result = self.comm.all_reduce(*args, **kwargs)
        if self.rank == 1 and result.dtype == "float32":
            result[-1] += 1
        return result

closeranks.init = lambda init=closeranks.init: Faulty(init())
"""


@pytest.fixture
def bench(tmp_path):
    def run(flags, *, at_startup="", status=0):
        (tmp_path / "sitecustomize.py").write_text(at_startup)
        path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
        done = subprocess.run(
            [sys.executable, "-m", "closeranks", "bench", *flags.split()],
            env={**os.environ, "PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_table_needs_only_numpy(bench):
    done = bench("--max-size 16", at_startup=NUMPY_ONLY)
    title, header, *rows = done.stdout.splitlines()
    assert "2 ranks" in title
    assert "busbw" in header
    assert [row.split()[:4] for row in rows] == [
        ["all_reduce", "float32", "8", "B"],
        ["all_reduce", "float32", "16", "B"],
    ]
    assert "[2/2] all_reduce float32 16 B" in done.stderr


def test_json_gives_the_bandwidths_of_every_collective(bench):
    flags = f"-n 3 --json --min-size 1k --max-size 1k --collective {' '.join(COLLECTIVES)}"
    report = json.loads(bench(flags).stdout)
    assert (report["ranks"], report["compare"]) == (3, None)
    assert {row["collective"] for row in report["results"]} == set(BUS_FACTORS_AT_3_RANKS)
    for row in report["results"]:
        whole = row["collective"] in ("all_reduce", "broadcast", "reduce")
        size = 1024 if whole else 1020
        algbw = size / row["latency_us"] / 1000
        assert row == {
            "collective": row["collective"],
            "dtype": "float32",
            "size_bytes": size,
            "latency_us": row["latency_us"],
            "algbw_gb_per_s": pytest.approx(algbw),
            "busbw_gb_per_s": pytest.approx(algbw * BUS_FACTORS_AT_3_RANKS[row["collective"]]),
        }


def test_under_a_launcher_it_is_one_rank_of_the_job():
    def body(_rank):
        command = [sys.executable, "-m", "closeranks", "bench", "--json", "--max-size=8"]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    with layout("aab"):
        first, *others = run_ranks(3, body)
    report = json.loads(first)
    assert (report["ranks"], report["hosts"], len(report["results"])) == (3, 2, 1)
    assert others == ["", ""]


def test_every_dtype(bench):
    report = json.loads(bench(f"--json --max-size 8 --dtype {' '.join(DTYPES)}").stdout)
    assert [row["dtype"] for row in report["results"]] == list(DTYPES)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_compare_adds_gloo(bench):
    flags = "--compare gloo --json --max-size 8 --dtype bfloat16 --collective"
    report = json.loads(bench(f"{flags} {' '.join(COLLECTIVES)}").stdout)
    assert report["compare"] == "gloo"
    assert len(report["results"]) == len(COLLECTIVES)
    for row in report["results"]:
        assert row["speedup"] == pytest.approx(row["gloo_latency_us"] / row["latency_us"])


def test_a_wrong_result_fails_the_run(bench):
    done = bench("--json --max-size 64", at_startup=FAULTY_LIBRARY, status=1)
    assert "closeranks gave a wrong result for all_reduce float32 8 B" in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("ranks", [2, 3, 64])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_sums_in_place_stay_finite(dtype, ranks):
    trial = Trial(Case("all_reduce", dtype, 4096), 0, ranks, as_tensors=False)
    values = trial.expected(root=0)
    for _ in range(trial.calls_per_reset - 1):
        values *= values.dtype.type(ranks)
    assert trial.calls_per_reset > 1
    assert np.isfinite(values).all()


@pytest.mark.parametrize(
    ("size", "texts"),
    [(8, "8,8B"), (4096, "4k,4K,4kB,4KiB,4 KiB"), (3 << 19, "1.5M"), (1 << 30, "1g,1024MiB")],
)
def test_sizes_parse_as_people_type_them(size, texts):
    assert {parse_size(text) for text in texts.split(",")} == {size}


def test_sizes_double_and_fit_the_ranks():
    assert [case.size for case in list_cases(["reduce"], ["int32"], 8, 40, 3)] == [8, 16, 32, 40]
    assert [case.size for case in list_cases(["gather"], ["int32"], 8, 40, 3)] == [12, 24, 36]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n 0", "expected 1 to"),
        ("--collective allreduce", "all_reduce"),
        ("--dtype fp32", "float32"),
        ("--min-size 0", "at least one byte"),
        ("--max-size 4x", "not '4x'"),
        ("--min-size 2k --max-size 1k", "--min-size (2 KiB) is above --max-size (1 KiB)"),
        ("--max-size 1000000G", "lower --max-size"),
        ("--compare nccl", "gloo"),
        ("--compare gloo", "needs torch"),
        ("--dtype bfloat16", "needs ml_dtypes or torch"),
    ],
)
def test_bad_input(flags, message, capsys, monkeypatch):
    for module in ("torch", "ml_dtypes"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_command_line_imports_neither_numpy_nor_torch():
    check = "import sys, closeranks.cli; assert not {'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


SUITE = Path(__file__).parents[3] / "bench/suites/suite.py"


def reporting(*medians, round_trip=0.1):
    """A program that gives these times: warm at 8 B and 16 KiB, and then fresh."""
    cases = [f"all_reduce,{kind},{size}" for kind in ("warm", "fresh") for size in (8, 16384)]
    lines = (f"{case},{us},{2 * us},{round_trip}" for case, us in zip(cases, medians, strict=True))
    return f'[ "$RANK" = 1 ] || echo "{os.linesep.join(lines)}"'


@pytest.fixture
def suite(tmp_path):
    """Runs `make bench`'s script on scripts in place of the measuring programs."""
    if not importlib.util.find_spec("matplotlib"):
        pytest.skip("needs matplotlib")

    def run(**programs):
        scripts = {f"bench/bench/bench_{name}": text for name, text in programs.items()}
        scripts.setdefault("bench/bench/bench_general", programs["closeranks"])
        for name in programs.keys() & {"openmpi", "mpich"}:
            scripts[f"venv/{name}/bin/mpirun"] = programs[name]
        for path, text in scripts.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / path).chmod(0o755)
        flags = "--only all_reduce --sizes 8 16k --rounds 1 --round-trip 0.1 --plot plot.svg"
        environment = {
            **os.environ,
            "BENCH_PEERS": str(tmp_path),
            "PYTHONPATH": str(SUITE.parents[1]),
        }
        environment.pop("BENCH_PROGRAMS", None)
        done = subprocess.run(
            [sys.executable, SUITE, *flags.split()],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        if "needs two cores" in done.stderr:
            pytest.skip("needs two cores")
        return done

    return run


def test_the_suite_judges_targets_and_draws_its_plot(suite, tmp_path):
    done = suite(
        closeranks=reporting(1, 10, 2, 20),
        general=reporting(1, 11, 2, 14),
        openmpi=reporting(2, 90, 1, 900),
        mpich=reporting(5, 80, 9, 640),
        floor=reporting(0.1, 8, 0.1, 10, round_trip=0.5),
    )
    assert done.returncode == 0, done.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()]
    assert ["fastest MPI / closeranks", "2.00", "8.00", "4.00"] in rows
    assert ["≤ 1.4", "1.38", "1.40", "met †"] in [row[1:] for row in rows]
    assert ["≤ 2", "10.00", "20.00", "missed †"] in [row[1:] for row in rows]
    assert ["fastest MPI / closeranks, lowest", "≥ 1", "2.00", "0.50", "missed"] in rows
    assert ["≤ 1.1", "1.25", "2.00", "missed †"] in [row[1:] for row in rows]
    assert ["MPICH", "5.00 (10.0)", "80.0 (160)", ""] in rows
    assert "Not measured: Open MPI UCC (only conda-forge" in done.stdout
    assert "MPICH" in (tmp_path / "plot.svg").read_text()


def test_a_failing_peer_is_listed_but_our_own_failure_fails_the_suite(suite):
    wrong = "echo 'error: wrong result at 8 bytes' >&2; exit 1"
    done = suite(closeranks=reporting(1, 1, 1, 1), mpich=wrong)
    assert done.returncode == 0, done.stderr
    assert "Not measured: MPICH (exit status 1: wrong result at 8 bytes)" in done.stdout
    assert done.stdout.partition("## Targets")[2].count("| not measured |") == 5

    done = suite(closeranks=wrong, mpich=reporting(1, 1, 1, 1))
    assert done.returncode == 1
    assert "closeranks failed in all_reduce: exit status 1: wrong result" in done.stderr
