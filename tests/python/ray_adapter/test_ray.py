"""closeranks.ray on a real cluster of two nodes. The checks themselves are in the driver."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from clusters import missing, new_cluster
from ray_cluster import RayCluster, attempts_without_a_route

DRIVER = Path(__file__).with_name("ray_driver.py")


@pytest.fixture(scope="module")
def driver():
    if importlib.util.find_spec("ray") is None:
        missing("Ray is not installed")
    with new_cluster(2) as cluster, RayCluster(cluster.hosts) as ray:
        ray.start_node(cluster.hosts[0], resources={"head": 1})
        ray.start_node(cluster.hosts[1], resources={"other": 1}, gpus=2)
        yield ray.start_driver(DRIVER)
        assert not any(map(attempts_without_a_route, cluster.hosts)), "Ray tried to look outside"


@pytest.mark.parametrize("check", re.findall(r"^def (check_\w+)", DRIVER.read_text(), re.M))
def test_on_two_nodes(driver, check):
    driver.output = ""
    driver.process.stdin.write(f"{check}\n".encode())
    driver.process.stdin.flush()
    driver.expect(f"{check} ended")
    assert f"{check} passed" in driver.output, driver.output


def test_importing_closeranks_does_not_import_ray():
    program = "import sys, closeranks; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
