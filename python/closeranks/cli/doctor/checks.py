"""Puts the doctor's report together. It is what --json prints, so its keys are public."""

import contextlib
import os
import subprocess
import time

from closeranks import _bootstrap, _native
from closeranks.cli import clock
from closeranks.cli.doctor import hardware, software
from closeranks.cli.doctor.findings import Facts, Findings
from closeranks.cli.launcher.plan import Nodes, plan_ranks
from closeranks.cli.processes import own_module_command

_FEWEST_TEST_RANKS = 2
_MOST_TEST_RANKS = 8
_SECONDS_FOR_TEST = 90
_TEST_RANK = "closeranks.cli.doctor.rank"
# These would take the self-test to somebody's real job.
_LEFT_OUT_OF_TEST = ("CLOSERANKS_JOIN", "CLOSERANKS_STORE", software.SECRET)
_DRAWN_AT_LAUNCH = {
    "MASTER_PORT": "(a free port)",
    "TORCHELASTIC_RUN_ID": "(random)",
    software.SECRET: "(random)",
}


def examine(ranks: int | None) -> Facts:
    findings = Findings()
    shown, good = software.check_settings(findings)
    # A bad setting has been named once, and should not hide what else is wrong.
    with software.only_settings(good):
        host = _native.describe_host(_bootstrap.ROOT)
        accelerators = _bootstrap.look_at_host(os.environ)
        ranks = ranks or _usual_ranks(accelerators)
        cpus = hardware.check_cpus(host, ranks, findings)
        launcher = software.check_launcher(findings)
        report = {
            "versions": software.check_versions(findings),
            "cpus": {**cpus, "instruction_set": software.instruction_set(good)},
            "accelerators": hardware.check_accelerators(accelerators, ranks, findings),
            "network": hardware.check_network(host, findings),
            "limits": hardware.check_limits(host, ranks, findings),
            "launcher": launcher,
            "settings": shown,
            "ranks": _check_plan(ranks, findings),
            "self_test": _test(min(max(ranks, _FEWEST_TEST_RANKS), _MOST_TEST_RANKS), findings),
        }
    return {"ok": findings.ok, "problems": findings.problems, **report}


def _usual_ranks(host: _native.AcceleratorHost) -> int:
    used = [kind for kind in host.describe() if kind["kind"] == host.chosen()]
    return sum(len(kind["visible"]) for kind in used) or _FEWEST_TEST_RANKS


def _check_plan(ranks: int, findings: Findings) -> list[Facts]:
    """Each rank's CPUs, and the variables that differ from this process's."""
    try:
        plans = plan_ranks([], ranks, nodes=Nodes(), bind=True, elastic=False, inherited=os.environ)
    except ValueError as error:
        problem, _, fix = str(error).partition("; ")
        findings.error(f"`closeranks run -n {ranks}` would fail: {problem}", fix or "change -n")
        return []
    return [
        {
            "rank": plan.rank,
            "cpus": list(plan.cpus),
            "environment": {
                name: _DRAWN_AT_LAUNCH.get(name, value)
                for name, value in sorted(plan.environment.items())
                if os.environ.get(name) != value
            },
        }
        for plan in plans
    ]


def _test(ranks: int, findings: Findings) -> Facts:
    environment = {k: v for k, v in os.environ.items() if k not in _LEFT_OUT_OF_TEST}
    command = [*own_module_command("closeranks"), "run", "-n", str(ranks), "--nnodes", "1"]
    started = time.monotonic()
    failure = _failure_of(
        [*command, *own_module_command(_TEST_RANK)], environment | _bootstrap.CPUS_ONLY
    )
    if failure:
        findings.error(
            f"the self-test on {ranks} ranks failed: {failure}",
            f"mend the cause above; to see all output: closeranks run -n {ranks} -m {_TEST_RANK}",
        )
    return {"ranks": ranks, "passed": not failure, "seconds": round(time.monotonic() - started, 2)}


def _failure_of(command: list[str], environment: dict[str, str]) -> str:
    """Empty if the job succeeds."""
    try:
        job = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return f"it could not start: {error.strerror}"
    with job:
        try:
            outputs = _await_outputs(job)
        finally:
            job.kill()
    if outputs is None:
        return f"it did not end within {_SECONDS_FOR_TEST} s"
    if job.returncode == 0:
        return ""
    # The ranks print their errors, the cause before its effects. The launcher ends with its own.
    reasons = outputs[0].splitlines()[:1] or outputs[1].splitlines()[-1:]
    return reasons[0] if reasons else f"exit status {job.returncode}"


def _await_outputs(job: subprocess.Popen[str]) -> tuple[str, str] | None:
    deadline = clock.now() + _SECONDS_FOR_TEST
    while clock.now() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return job.communicate(timeout=clock.SECONDS_BETWEEN_READINGS)
    return None
