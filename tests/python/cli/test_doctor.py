"""`closeranks doctor`, on this host and on made-up ones."""

import importlib.metadata
import json
import os
import re
import resource
import sys
from pathlib import Path

from fake_hosts import host_fixture  # noqa: F401
from launching import CLOSERANKS, Launcher


def run(directory, command, **environment):
    with Launcher(directory) as launcher:
        job = launcher.start(command, env=environment)
        # The self-test has a limit of its own, and the report must fit in the pipe.
        return job.finish(120), job.output


def problems(report, severity):
    chosen = [each for each in report["problems"] if each["severity"] == severity]
    return [f"{each['problem']} => {each['fix']}" for each in chosen]


def assert_matches(texts, *patterns):
    for pattern in patterns:
        assert sum(bool(re.search(pattern, text)) for text in texts) == 1, (pattern, texts)


def test_describes_this_host_without_importing_a_framework(tmp_path):
    program = (
        "import sys; from closeranks import cli; status = cli.main(); "
        "assert not {'torch', 'jax', 'ray', 'libtpu'} & set(sys.modules); sys.exit(status)"
    )
    status, output = run(
        tmp_path,
        [sys.executable, "-c", program, "doctor", "--json", "-n", "3"],
        CLOSERANKS_JOB="hunter2",
        CLOSERANKS_ISA="Portable",
        CLOSERANKS_ACCELERATOR="none",
        CLOSERANKS_STORE=f"file://{tmp_path}/store",
        PMI_RANK="1",
        PMI_SIZE="4",
    )
    report = json.loads(output)
    assert (status, report["ok"], problems(report, "error")) == (0, True, [])
    assert "hunter2" not in output
    assert not (tmp_path / "store").exists()
    cpus = [cpu for node in report["cpus"]["numa_nodes"] for cpu in node["cpus"]]
    assert sorted(cpus) == sorted(os.sched_getaffinity(0))
    assert report["cpus"]["instruction_set"] == "portable"
    assert "127.0.0.1" in report["network"]["interfaces"]["lo"]
    assert report["limits"]["descriptors"] == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert report["versions"]["numpy"] == importlib.metadata.version("numpy")
    assert report["launcher"] == {"name": "PMI", "rank": 1, "size": 4}
    assert [rank["environment"]["LOCAL_RANK"] for rank in report["ranks"]] == ["0", "1", "2"]
    assert (report["self_test"]["ranks"], report["self_test"]["passed"]) == (3, True)


def test_names_every_problem_with_its_fix(host, tmp_path):
    host.add_tpus("v5e", 1)
    host.add_nvidia(0, reachable=False)
    host.add_ascends(2)
    host.write("sys/class/infiniband/fake0/ports/1/state", "4: ACTIVE")
    host.write("proc/self/mountinfo", "30 23 0:26 / /cg rw - cgroup2 cgroup2 rw")
    host.write("proc/self/cgroup", "0::/pod/job")
    host.write("cg/pod/memory.max", 100 << 20)
    host.write("cg/pod/job/memory.max", "max")
    host.write("cg/pod/job/cpu.max", "50000 100000")
    for name, version, rest in [("torch", "2.9.1+cpu", ""), ("closeranks", "1", "torch>=2.14")]:
        metadata = f"Name: {name}\nVersion: {version}\nRequires-Dist: {rest}; extra == 'torch'"
        host.write(f"python/{name}-{version}.dist-info/METADATA", metadata)
    status, output = run(
        tmp_path,
        ["sh", "-c", 'ulimit -Sn 70; exec "$@"', "sh", *host.command("doctor", "--json", "-n", 2)],
        PYTHONPATH=os.pathsep.join([str(host.root / "python"), *sys.path]),
        TPU_LIBRARY_PATH="/nowhere",
        ASCEND_RT_VISIBLE_DEVICES="7",
        CLOSERANKS_TRANSPORT="pigeon",
        CLOSERANKS_HEARTBEAT="often",
        CLOSERANKS_INTERFACE="nope0",
        CLOSERANKS_STORE="somewhere",
        CLOSERANKS_JOBS="hunter2",
        closeranks_elastic="1",
        RANK="3",
    )
    report = json.loads(output)
    assert (status, report["ok"], report["self_test"]["passed"]) == (1, False, True)
    assert "hunter2" not in output
    assert (report["limits"]["cpu_quota"], report["limits"]["memory_limit_bytes"]) == (
        0.5,
        100 << 20,
    )
    errors = [
        *(f"{name} is '.* => correct CLOSERANKS_{name}" for name in ("TRANSPORT", "HEARTBEAT")),
        "INTERFACE is 'nope0', but this host has lo",
        "STORE is 'somewhere'",
        "RANK is set but WORLD_SIZE is not",
        "1 TPU chips, too few for 2 ranks.* => start at most 1",
    ]
    assert_matches(problems(report, "error"), *errors)
    assert len(problems(report, "error")) == len(errors)
    assert_matches(
        problems(report, "warning"),
        "CLOSERANKS_JOBS is not a setting.* => rename it to CLOSERANKS_JOB$",
        "closeranks_elastic is not a setting.* => rename it to CLOSERANKS_ELASTIC$",
        "quota of 0.5 would throttle|take turns on 1 CPU",
        "100 MiB of memory",
        "70 descriptors.* => ulimit -n 1024",
        r"torch is 2\.9\.1.* => pip install 'torch>=2.14'",
        "TPU_LIBRARY_PATH is '/nowhere'",
        "huge pages are off",
        r"will use TCP, .* fake0:1 => install UCX .* CLOSERANKS_TRANSPORT=shm\+ucx",
        r"1 nvidia device\(s\), but /dev has none",
        "ascend runtime was not found => install CANN",
        "ASCEND_RT_VISIBLE_DEVICES='7' hides every ascend device => .*from 0 to 1",
    )


def test_text_shows_each_ranks_chip_and_a_failing_self_test(host, tmp_path):
    host.add_tpus("v4", 2)
    host.write("broken/numpy.py", "raise ImportError('built for another CPU')")
    status, output = run(
        tmp_path,
        host.command("doctor"),
        TPU_LIBRARY_PATH=host.libtpu,
        PYTHONPATH=os.pathsep.join([str(host.root / "broken"), *sys.path]),
    )
    text = " ".join(output.split())
    assert status == 1
    assert f"2 tpu, runtime {host.libtpu} 0000:01:00.0, v4, NUMA node 0" in text
    assert re.search(r"all ranks .*TPU_PROCESS_BOUNDS=1,2,1 .* rank 1 .*TPU_VISIBLE_CHIPS=1", text)
    assert re.search(r"Error the self-test on 2 ranks failed: rank \d: built for another CPU", text)


def test_warns_of_a_forced_kind_that_is_not_there(host, tmp_path):
    host.add_nvidia(0)
    status, output = run(tmp_path, host.command("doctor", "--json"), CLOSERANKS_ACCELERATOR="tpu")
    assert status == 0
    assert_matches(problems(json.loads(output), "warning"), "for tpu devices, but none was found")


def test_output_that_cannot_be_written_gets_no_traceback(tmp_path):
    for script, expected in [
        (
            '"$@" > /dev/full',
            (1, "closeranks: could not write the output: No space left on device"),
        ),
        ('"$@" >&-', (1, "closeranks: could not write the output: stdout is closed")),
        ('"$@" | true', (0, "")),
    ]:
        status, output = run(tmp_path, ["sh", "-c", script, "sh", *CLOSERANKS, "doctor"])
        assert (status, output.strip()) == expected


def test_the_self_test_and_the_benchmark_import_nothing_from_the_current_directory(tmp_path):
    for name in ("argparse", "statistics", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    script = Path(sys.executable).with_name("closeranks")
    for words in (["doctor"], ["bench", "--max-size=8"]):
        status, output = run(tmp_path, [script, *words])
        assert status == 0, output


def test_help_has_examples(tmp_path):
    status, output = run(tmp_path, [*CLOSERANKS, "doctor", "--help"])
    assert status == 0
    assert "closeranks doctor -n 8" in output
