"""Runs the manual's samples as they are printed, and follows its links."""

import contextlib
import importlib.util
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 (DDP needs it, and each forked rank would take seconds to import it)

import closeranks as cr
from clusters import missing, new_cluster
from launching import CLOSERANKS, Launcher
from manual import PAGES, ROOT, anchors_of, links_of, prose_of, samples_of
from ranks import Died, run_program, run_ranks
from ray_cluster import RayCluster, attempts_without_a_route

LIMIT = 120
# Where `make test` has built the libraries by now.
LIBRARIES = ROOT / "build/python"
C_PROGRAM = """\
#include <closeranks/closeranks.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {{
{}}}
"""
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    # The samples are for CPUs, whatever else this host has.
    "CLOSERANKS_ACCELERATOR": "none",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    # Optimising machine code would only cost time.
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
}

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def all_samples():
    for page in PAGES:
        # test_every_block_runs_or_says_why_not reports this, without ending the collection.
        with contextlib.suppress(ValueError):
            for sample in samples_of(page.read_text()):
                if "slurm" not in sample.options:
                    yield pytest.param(sample, id=f"{page.name}:{sample.line}")


def imports(sample, module):
    found = re.search(rf"(?m)^(import|from) {module}\b", sample.code)
    if found and importlib.util.find_spec(module) is None:
        missing(f"{module} is not installed")
    return found


def finish(launches):
    for launch in launches:
        assert launch.finish(LIMIT) == 0, launch.output
    return "".join(launch.output for launch in launches)


def run_python(sample, _folder):
    if imports(sample, "ray"):
        return run_on_ray(sample)
    variables = dict(sample.options)
    size = int(variables.pop("ranks", 2))
    options = {"env": ENVIRONMENT | variables, "timeout": LIMIT}
    if imports(sample, "jax"):  # Its threads do not survive a fork.
        return "".join(run_program(size, sample.code, **options))

    def body(rank):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(sample.code, {"__name__": "__main__"})
        return output.getvalue()

    results = run_ranks(size, body, may_die=range(size), **options)
    deaths = [result.exit_code for result in results if isinstance(result, Died)]
    assert deaths == [-9] * sample.code.count("signal.SIGKILL")
    return "".join(result for result in results if not isinstance(result, Died))


def run_on_ray(sample):
    with new_cluster(1) as cluster, RayCluster(cluster.hosts) as ray:
        (head,) = cluster.hosts
        ray.start_node(head, resources={})
        driver = head.command(sys.executable, "-c", sample.code)
        output = finish([ray.start(driver, env=ray.environment | {"RAY_ADDRESS": ray.address})])
        assert not attempts_without_a_route(head), "Ray tried to look outside"
        return output


def run_commands(sample, folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    for name, code in sample.files.items():
        (folder / name).write_text(code)
    variables = ENVIRONMENT | sample.options
    command = ["bash", "-euo", "pipefail", "-c", sample.code]
    if "hosts" not in variables:
        with Launcher(folder) as launcher:
            return finish([launcher.start(command, env=variables)])
    with new_cluster(int(variables.pop("hosts"))) as cluster, Launcher(folder) as launcher:
        variables["HOST0"] = cluster.hosts[0].ipv4
        launches = [
            launcher.start(host.command(*command), env=variables | {"NODE": str(node)})
            for node, host in enumerate(cluster.hosts)
        ]
        return finish(launches)


def run_c(sample, folder):
    if not (LIBRARIES / "libcloseranks.so").exists():
        missing("the C library is not built: make test-cpp-plain")
    (folder / "sample.c").write_text(C_PROGRAM.format(sample.code))
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-Wall", "-Werror", f"-I{ROOT}/include"]
    library = [f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lcloseranks"]
    subprocess.run([*compiler, "sample.c", "-o", "sample", *library], cwd=folder, check=True)
    variables = ENVIRONMENT | sample.options
    command = [*CLOSERANKS, "run", "-n", variables.pop("ranks", "2"), "./sample"]
    with Launcher(folder) as launcher:
        return finish([launcher.start(command, env=variables)])


@pytest.mark.parametrize("sample", list(all_samples()))
def test_sample(sample, tmp_path):
    run = {"python": run_python, "sh": run_commands, "c": run_c}[sample.language]
    output = run(sample, tmp_path)
    # The ranks' line ends may interleave.
    assert not [line for line in sample.output if line not in output], output


@for_each_page
def test_every_block_runs_or_says_why_not(page):
    samples_of(page.read_text())


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```rust\nmain()\n```", "cannot run 'rust'"),
        ("- item\n\n  ```\n  ls\n  ```", "cannot run ''"),
        ("<!-- not run: -->\n```sh\nls\n```", "cannot follow the marker"),
        ("<!-- output -->\n```text\n1\n```", "cannot follow the marker"),
        ("```python\n# idle.py\npass\n```", "no command starts idle.py"),
        ("```sh\nls\n", "has no end"),
    ],
)
def test_a_block_cannot_slip_through(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        samples_of(text)


@for_each_page
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors_of(target.read_text()))

    text = page.read_text()
    assert not [link for link in links_of(text) if "://" not in link and not leads_somewhere(link)]
    folders = "bench|examples|include|python|scripts|src|tests"
    paths = re.findall(rf"`((?:{folders})/[\w/.-]+)`", prose_of(text))
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_every_page_can_be_reached_from_the_readme():
    reached = [PAGES[0]]
    for page in reached:
        targets = {
            (page.parent / link.split("#")[0]).resolve() for link in links_of(page.read_text())
        }
        reached += [other for other in PAGES if other in targets and other not in reached]
    assert sorted(reached) == sorted(PAGES)


def test_the_api_page_has_every_public_name():
    quoted = re.findall("`([^`]+)`", prose_of((ROOT / "docs/api.md").read_text()))
    members = [name for kind in (cr.Communicator, cr.Work) for name in vars(kind) if name[0] != "_"]
    assert not {*cr.__all__, *members} - set(re.findall(r"\w+", " ".join(quoted)))
