"""The doctor's look at the hardware and its limits."""

import os
import platform
import resource
from pathlib import Path

from closeranks import _bootstrap, _native
from closeranks.cli.doctor.findings import Facts, Findings

MIB = 1 << 20
_DESCRIPTORS_TO_SPARE = 64
_DESCRIPTORS_PER_RANK = 4
# Python, NumPy and the library's buffers, before any of the program's data.
_MEMORY_PER_RANK = 64 * MIB
_DOCKERS_SHARED_MEMORY = 64 * MIB
_TPUS_WITHOUT_HUGE_PAGES = ("v3", "plc", "v4", "v5p")
_HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"
_HOW_TO_GET_RUNTIME = {
    "tpu": "pip install libtpu, or set TPU_LIBRARY_PATH to libtpu.so",
    "ascend": "install CANN, and source its set_env.sh",
    "nvidia": "install the driver's libcuda.so.1, or add its folder to LD_LIBRARY_PATH",
    "amd": "install ROCm or set ROCM_PATH, unless your framework brings its own",
}

_GET_UCX = (
    "install UCX 1.13 or newer with its headers and then closeranks again; "
    "a container also needs /dev/infiniband"
)


def check_cpus(host: Facts, ranks: int, findings: Findings) -> Facts:
    nodes: dict[int, list[int]] = {}
    for node, cpus in host["cores"]:
        nodes.setdefault(node, []).extend(cpus)
    count, quota = sum(map(len, nodes.values())), host["cpu_quota"]
    if ranks > count:
        findings.warning(
            f"{ranks} ranks would take turns on {count} CPU(s), which slows every collective",
            f"start at most {count}, or allow more CPUs (taskset, docker --cpuset-cpus)",
        )
    elif quota is not None and ranks > quota:
        findings.warning(
            f"a CPU quota of {quota:g} would throttle {ranks} ranks",
            f"raise the quota to {ranks} (docker --cpus, a pod's limits.cpu), or start fewer",
        )
    return {
        "architecture": platform.machine(),
        "count": count,
        "cores": len(host["cores"]),
        "numa_nodes": [{"node": node, "cpus": sorted(nodes[node])} for node in sorted(nodes)],
        "instruction_sets": _native.supported_isas(),
    }


def check_network(host: Facts, findings: Findings) -> Facts:
    if host["rdma_ports"] and "ucx" not in os.environ.get("CLOSERANKS_TRANSPORT", "").lower():
        fix = "to try RDMA, set CLOSERANKS_TRANSPORT=shm+ucx on all hosts"
        findings.warning(
            f"hosts will use TCP, though this one has RDMA: {', '.join(host['rdma_ports'])}",
            fix if host["ucx_has_rdma"] else f"{_GET_UCX}. Then, {fix}",
        )
    elif host["rdma_ports"] and not host["ucx_has_rdma"]:
        findings.warning(f"UCX cannot use the RDMA ports {', '.join(host['rdma_ports'])}", _GET_UCX)
    return {"interfaces": host["interfaces"], "rdma_ports": host["rdma_ports"]}


def check_limits(host: Facts, ranks: int, findings: Findings) -> Facts:
    descriptors, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors < (wanted := _DESCRIPTORS_TO_SPARE + _DESCRIPTORS_PER_RANK * ranks):
        raised = max(wanted, 1024)
        findings.warning(
            f"the limit of {descriptors} descriptors is tight for {ranks} ranks",
            f"ulimit -n {raised}"
            + f", after raising the hard limit of {ceiling} (docker --ulimit nofile, limits.conf)"
            * (ceiling < raised),
        )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (usable := min(memory, host["memory_limit"] or memory)) < ranks * _MEMORY_PER_RANK:
        findings.warning(
            f"{usable // MIB} MiB of memory is too little for {ranks} ranks and their data",
            "start fewer, or raise the limit (docker --memory, a pod's limits.memory)",
        )
    shared = _size_of_file_system(Path(_bootstrap.ROOT, "dev/shm"))
    if shared is not None and 0 < shared <= _DOCKERS_SHARED_MEMORY:
        findings.warning(
            f"/dev/shm holds only {shared / MIB:g} MiB; closeranks does not use it, "
            "but NCCL, Ray and torch's DataLoader do",
            "if you use those, enlarge it (docker --shm-size)",
        )
    return {
        "descriptors": descriptors,
        "cpu_quota": host["cpu_quota"],
        "memory_bytes": memory,
        "memory_limit_bytes": host["memory_limit"],
        "dev_shm_bytes": shared,
    }


def _size_of_file_system(path: Path) -> int | None:
    try:
        status = os.statvfs(path)
    except OSError:
        return None
    return status.f_blocks * status.f_frsize


def check_accelerators(
    host: _native.AcceleratorHost, ranks: int, findings: Findings
) -> list[Facts]:
    if (library := os.environ.get("TPU_LIBRARY_PATH")) and not os.path.isfile(library):
        findings.warning(
            f"TPU_LIBRARY_PATH is '{library}', which is not a file",
            "set it to the path of libtpu.so, or unset it",
        )
    kinds = [{**kind, "used": kind["kind"] == host.chosen()} for kind in host.describe()]
    if host.chosen() and not any(kind["used"] for kind in kinds):
        findings.warning(
            f"ranks would be prepared for {host.chosen()} devices, but none was found",
            "unless you mean to force that, unset CLOSERANKS_ACCELERATOR and JAX_FORCE_TPU_INIT",
        )
    for kind in kinds:
        _check_kind(kind, ranks, findings)
    return kinds


def _check_kind(found: Facts, ranks: int, findings: Findings) -> None:
    kind, chips, visible = found["kind"], found["chips"], len(found["visible"])
    if not chips:
        findings.warning(
            f"the kernel lists {found['unreachable']} {kind} device(s), but /dev has none",
            "load the vendor's driver, or pass the devices to this container",
        )
        return
    if not found["runtime"]:
        findings.warning(f"the {kind} runtime was not found", _HOW_TO_GET_RUNTIME[kind])
    if not visible:
        name = found["restricted_by"]
        findings.warning(
            f"{name}='{os.environ[name]}' hides every {kind} device",
            f"unset it, or list numbers from 0 to {len(chips) - 1}",
        )
    elif found["used"] and kind != "tpu" and ranks > visible:
        findings.warning(
            f"{ranks} ranks would share {visible} {kind} device(s), "
            "so their tensors would pass through host memory",
            f"start {visible}, unless the job runs on the CPUs",
        )
    if kind == "tpu" and chips[-1]["model"] not in _TPUS_WITHOUT_HUGE_PAGES and not _huge_pages():
        findings.warning(
            "transparent huge pages are off, which slows the start of the TPU runtime",
            f"echo always | sudo tee /{_HUGE_PAGES}",
        )


def _huge_pages() -> bool:
    try:
        return "[always]" in Path(_bootstrap.ROOT, _HUGE_PAGES).read_text()
    except OSError:
        return False
