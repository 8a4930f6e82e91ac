"""Finding accelerators and their runtimes, with the installed JAX as the oracle."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import closeranks as cr
from closeranks import _bootstrap
from clusters import missing
from fake_hosts import TPU_IDS, FakeHost, host_fixture  # noqa: F401


def found(**environment):
    return {kind["kind"]: kind for kind in _bootstrap.look_at_host(environment).describe()}


def nodes(chips):
    return [chip["numa_node"] for chip in chips]


def ask_jax(cases, environment):
    if importlib.util.find_spec("jax") is None:
        missing("JAX is not installed")
    question = json.dumps([[str(host.root), variables] for host, variables in cases])
    command = [sys.executable, Path(__file__).with_name("jax_detection.py"), question]
    environment = {**os.environ, **environment, "TPU_SKIP_MDS_QUERY": "1"}
    return json.loads(subprocess.check_output(command, env=environment, timeout=120))


def test_discovery_and_bootstrap_agree_with_jax(host, tmp_path, monkeypatch):
    library = {"TPU_LIBRARY_PATH": host.libtpu}
    force = {"JAX_FORCE_TPU_INIT": ""}
    own = {"GRPC_VERBOSITY": "", "TPU_ML_PLATFORM": "mine", "LIBTPU_INIT_ARGS": "--first=1"}
    no_barrier = {"LIBTPU_INIT_ARGS": "--xla_tpu_use_enhanced_launch_barrier=false"}
    cases = [(host, force), (host, force | own), (host, force | no_barrier)]
    for index, generation in enumerate(TPU_IDS):
        tpus = FakeHost(tmp_path / generation)
        tpus.add_look_alikes()
        tpus.add_tpus(generation, index + 1)
        cases += [(tpus, library), (tpus, force), (tpus, {})]
    gpus = FakeHost(tmp_path / "gpus")
    gpus.add_look_alikes()
    gpus.add_nvidia(0)
    for index in (1, 2, 10):
        gpus.add_amd(index)
    cases.append((gpus, force))

    with monkeypatch.context() as patch:
        patch.setenv("CLOSERANKS_ACCELERATOR", " TPU ")
        jax = ask_jax(cases, cr.bootstrap(apply=False))
    names = {"ml_framework_name": "closeranks", "ml_framework_version": cr.__version__}
    assert jax["inherited"] == ["tpu,cpu", names]
    assert set(jax["ids"]) <= set(TPU_IDS.values()), "JAX knows of a new generation"

    def as_ours(text):
        text = text.replace("JAX", "closeranks").strip()
        return text.replace(importlib.metadata.version("jax"), cr.__version__)

    for (each, variables), answer in zip(cases, jax["answers"], strict=True):
        monkeypatch.setattr(_bootstrap, "ROOT", str(each.root))
        kinds = found()
        models = [chip["model"] for chip in kinds.get("tpu", {}).get("chips", [])]
        if each.root.name in TPU_IDS and TPU_IDS[each.root.name] not in jax["ids"]:
            assert set(models) == {each.root.name}  # newer than this JAX
            continue
        count, generation = answer["tpus"]
        assert models == [str(generation).removeprefix("tpu")] * count
        assert ("nvidia" in kinds) == answer["nvidia"]
        assert len(kinds.get("amd", {}).get("chips", [])) == answer["amd"]
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            ours = variables | cr.bootstrap(apply=False)
        theirs = {name: as_ours(value) for name, value in answer["environment"].items()}
        # JAX and torch_xla want opposite flags there, so each sets its own.
        theirs.pop("LIBTPU_INIT_ARGS", None)
        assert ours == variables | theirs


def test_look_alikes_and_unreadable_files_are_no_accelerators(host):
    assert found() == {}
    host.add_look_alikes()
    host.write("dev/nvidiactl")
    host.write("dev/nvidia99999999999999999999")
    # Permissions would not stop root, but these do.
    devices = host.root / "sys/bus/pci/devices"
    (devices / "a/vendor").mkdir(parents=True)
    host.write(devices / "b/vendor", "0x1ae0").with_name("device").symlink_to("device")
    (devices / "c").symlink_to("nowhere")
    host.write(devices / "d/vendor").write_bytes(b"\xff\0" * 5000)
    (host.root / "sys/class/kfd/kfd/topology/nodes/1/properties").mkdir(parents=True)
    assert found() == {}

    host.add_tpus("v4", 2)
    max(devices.glob("*/numa_node")).write_text("many")
    assert nodes(found()["tpu"]["chips"]) == [0, None]


def test_ascend(host):
    host.add_look_alikes()
    host.add_ascends(4)
    npus = found(ASCEND_RT_VISIBLE_DEVICES="1,3")["ascend"]
    assert {chip["model"] for chip in npus["chips"]} == {"910B"}
    assert (nodes(npus["chips"]), len(npus["visible"]), npus["runtime"]) == ([0, 1, 2, 3], 2, "")
    library = host.write("elsewhere/lib64/libascendcl.so")
    assert found(ASCEND_HOME_PATH=str(library.parents[1]))["ascend"]["runtime"] == str(library)

    # A container that was given one whole chip and one virtual one.
    for chip in (0, 1, 3):
        (host.root / f"dev/davinci{chip}").unlink()
    host.write("dev/vdavinci100")
    npus = found()["ascend"]
    assert (nodes(npus["chips"]), npus["unreachable"]) == ([None, None], 2)


def test_nvidia(host):
    host.add_look_alikes()
    for minor, node in [(3, 0), (2, 1), (10, 2), (0, 3)]:
        host.add_nvidia(minor, node, reachable=minor != 2)
    library = host.write("usr/lib64/libcuda.so.1")
    gpus = found()["nvidia"]
    assert (nodes(gpus["chips"]), gpus["unreachable"]) == ([0, 2, 3], 1)
    assert (gpus["chips"][0]["model"], gpus["runtime"]) == ("NVIDIA H100", str(library))
    for value, expected in {
        "2, 0": [3, 0],
        "1,7,0": [2],
        "": [],
        "-1": [],
        "GPU-8932f937,MIG-1b": [None, None],
    }.items():
        assert nodes(found(CUDA_VISIBLE_DEVICES=value)["nvidia"]["visible"]) == expected


def test_gpus_that_the_bus_does_not_show(host):
    host.write("dev/dxg")
    assert found() == {}
    host.write("usr/lib/wsl/lib/libcuda.so.1")
    assert {name: len(kind["chips"]) for name, kind in found().items()} == {"nvidia": 1}
    host.write("dev/nvidia4")
    host.write("dev/nvidia5")
    assert nodes(found()["nvidia"]["chips"]) == [None, None]


def test_amd(host):
    for index, node in [(10, 2), (2, 0), (3, 1)]:
        host.add_amd(index, node)
    gpus = found(ROCR_VISIBLE_DEVICES="2,1", HIP_VISIBLE_DEVICES="0", CUDA_VISIBLE_DEVICES="")
    assert gpus["amd"]["chips"][0] == {"model": "gfx90a", "address": "0000:02:00.0", "numa_node": 0}
    assert (nodes(gpus["amd"]["chips"]), nodes(gpus["amd"]["visible"])) == ([0, 1, 2], [2])
    (host.root / "dev/kfd").unlink()
    assert (found()["amd"]["chips"], found()["amd"]["unreachable"]) == ([], 3)


def test_libtpu_is_the_named_file_and_else_the_package(host, monkeypatch):
    host.add_tpus("v5e", 1)
    monkeypatch.setattr(sys, "path", [])
    assert found()["tpu"]["runtime"] == ""
    sys.path.append(str(host.root / "python"))
    named = str(host.write("custom.so"))
    assert found(TPU_LIBRARY_PATH=named)["tpu"]["runtime"] == named
    assert found(TPU_LIBRARY_PATH=str(host.root))["tpu"]["runtime"] == host.libtpu
