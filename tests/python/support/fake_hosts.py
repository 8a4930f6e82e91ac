"""Made-up /sys, /proc and /dev trees. No file in them is a real device or library."""

import os
import sys

import pytest

from closeranks import _bootstrap

TPU_IDS = {
    "v3": "0x0027",
    "plc": "0x0056",
    "v4": "0x005e",
    "v5p": "0x0062",
    "v5e": "0x0063",
    "v6e": "0x006f",
    "7x": "0x0076",
    "8i": "0x0083",
    "8t": "0x007c",
}


class FakeHost:
    def __init__(self, root):
        self.root = root
        self.libtpu = str(self.write("python/libtpu/libtpu.so", "not a library"))
        self._buses = 0

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
        return file

    def add_pci(self, vendor, device, kind="0xff0000", node=-1):
        self._buses += 1
        address = f"0000:{self._buses:02x}:00.0"
        facts = {"vendor": vendor, "device": device, "class": kind, "numa_node": node}
        for name, value in facts.items():
            self.write(f"sys/bus/pci/devices/{address}/{name}", value)
        return address

    def add_tpus(self, generation, count):
        for chip in range(count):
            self.add_pci("0x1ae0", TPU_IDS[generation], node=2 * chip // count)

    def add_ascends(self, count, device="0xd802"):
        for chip in range(count):
            self.add_pci("0x19e5", device, "0x120000", node=chip)
            self.write(f"dev/davinci{chip}")

    def add_nvidia(self, minor, node=0, model="NVIDIA H100", reachable=True):
        address = self.add_pci("0x10de", "0x2330", "0x030200", node)
        about = f"Model: \t\t {model}\nIRQ:   \t\t 18\nDevice Minor: \t {minor}"
        self.write(f"proc/driver/nvidia/gpus/{address}/information", about)
        self.write("dev/nvidiactl")
        if reachable:
            self.write(f"dev/nvidia{minor}")

    def add_amd(self, index, node=0, simds=440):
        self.add_pci("0x1002", "0x740c", "0x038000", node)
        properties = (
            f"cpu_cores_count 0\nsimd_count {simds}\nsimd_id_base 7\n"
            f"gfx_target_version 90010\nlocation_id {self._buses << 8}\ndomain 0"
        )
        self.write(f"sys/class/kfd/kfd/topology/nodes/{index}/properties", properties)
        self.write("dev/kfd")

    def add_look_alikes(self):
        self.add_pci("0x1ae0", "0x0042", "0x020000")  # Google's network card
        self.add_pci("0x1ae0", "0x001f", "0x010802")  # and its disk
        self.add_pci("0x8086", TPU_IDS["v4"])
        self.add_pci("0x19e5", "0xa250", "0x120000")  # a compression engine
        self.add_pci("0x10de", "0x22a3", "0x068000")  # an NVSwitch
        self.add_pci("0x10de", "0x1aef", "0x040300")  # a graphics card's audio
        self.add_amd(0, simds=0)  # a CPU
        for name in ("davinci_manager", "devmm_svm", "nvidia-uvm", "nvidia-caps/nvidia-cap1"):
            self.write(f"dev/{name}")

    def command(self, *words):
        """The `closeranks` command, on this host."""
        program = (
            "import sys; from closeranks import _bootstrap, cli; "
            "_bootstrap.ROOT = sys.argv.pop(1); sys.exit(cli.main())"
        )
        return [sys.executable, "-c", program, str(self.root), *map(str, words)]


@pytest.fixture(name="host")
def host_fixture(tmp_path, monkeypatch):
    """An empty host, on which this process runs with little in its environment."""
    host = FakeHost(tmp_path / "host")
    monkeypatch.setattr(_bootstrap, "ROOT", str(host.root))
    before = dict(os.environ)
    for name in before:
        if name not in ("PATH", "HOME", "CI") and not name.startswith(("PYT", "LD_PRELOAD")):
            del os.environ[name]
    yield host
    os.environ.clear()
    os.environ.update(before)
