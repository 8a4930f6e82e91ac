"""`closeranks run` as one of several nodes, all of them on loopback."""

import json

import pytest

from closeranks.cli.launcher.plan import reserve_port
from launching import CLOSERANKS

SUM_RANKS = """
    import closeranks as cr, numpy as np
    for _ in range(2):
        say("sum", cr.init(timeout=20).all_reduce(np.array([rank]))[0])
"""


@pytest.fixture
def start_node(launcher):
    def start(node, ranks, dash="-", **options):
        values = {"node-rank": node, "master-addr": "localhost", "master-port": port}
        flags = [f"--{name.replace('-', dash)}={value}" for name, value in values.items()]
        command = [*CLOSERANKS, "run", "-n", str(ranks), "--nnodes", "2", *flags, "script.py"]
        return launcher.start(command, **options)

    with reserve_port() as reservation:
        port = reservation.getsockname()[1]
        yield start


def test_numbers_the_ranks_across_nodes(launcher, start_node):
    launcher.write_script("with open(f'{rank}.json', 'w') as f: json.dump(dict(os.environ), f)")
    secret = {"CLOSERANKS_JOB": "mine"}
    for node in [start_node(0, 2, env=secret), start_node(1, 2, dash="_", env=secret)]:
        assert node.finish() == 0, node.output
    found = [json.loads((launcher.directory / f"{rank}.json").read_text()) for rank in range(4)]
    for rank, environment in enumerate(found):
        expected = {
            **secret,
            **dict.fromkeys(["RANK", "ROLE_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], "4"),
            **dict.fromkeys(["LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"], "2"),
            **{name: found[0][name] for name in ["MASTER_PORT", "TORCHELASTIC_RUN_ID"]},
            "LOCAL_RANK": str(rank % 2),
            "GROUP_RANK": str(rank // 2),
            "MASTER_ADDR": "localhost",
        }
        assert {name: environment[name] for name in expected} == expected


def test_nodes_form_one_job(launcher, start_node):
    launcher.write_script(SUM_RANKS)
    for node in [start_node(1, 2), start_node(0, 2)]:
        assert (node.finish(), node.lines) == (0, ["sum 6"] * 4)


def test_nodes_that_disagree_on_n_say_so(launcher, start_node):
    launcher.write_script(SUM_RANKS)
    for node in [start_node(0, 2), start_node(1, 1)]:
        assert node.finish() == 1
        assert "rank 1 expects 2 ranks, but rank 0 expects 4" in node.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nnodes 0", "at least 1"),
        ("--nnodes 2 --node-rank 1", "need --node-rank and --master-addr"),
        ("--nnodes 2 --master-addr localhost", "need --node-rank and --master-addr"),
        ("--nnodes 2 --node-rank 2 --master-addr localhost", "from 0 to 1, not 2"),
        ("--master-port 70000", "from 1 to 65535"),
    ],
)
def test_explains_bad_flags(launcher, flags, message):
    job = launcher.run(1, "", flags=flags.split())
    assert job.finish() == 2
    assert message in job.lines[-1]
