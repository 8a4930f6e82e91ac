"""A real Slurm whose nodes, n1 and n2, are network namespaces with no route out."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from launching import NamespaceLauncher, wait_until

NODES = ("n1", "n2")
# Nothing here uses cgroups, so Slurm finds a step's processes by their ancestry.
CONFIGURATION = """\
ClusterName=test
SlurmctldHost=n1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MailProg=/bin/true
KillWait=20
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
NodeName=n[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""
AS_NODE = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'


class SlurmCluster(NamespaceLauncher):
    def __init__(self, hosts):
        # pytest's folders have names too long for Slurm's Unix sockets.
        self._scratch = tempfile.TemporaryDirectory(prefix="slurm", ignore_cleanup_errors=True)
        super().__init__(Path(self._scratch.name), hosts)
        self.environment = {
            "SLURM_CONF": str(self.directory / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "CLOSERANKS_ACCELERATOR": "none",
        }

    def on_node(self, node, *words, **options):
        host, names = self.hosts[NODES.index(node)], self.directory / "hosts"
        command = host.command("unshare", "--uts", "sh", "-c", AS_NODE, node, names, *words)
        return self.start(command, env=self.environment, **options)

    def run(self, *words):
        """Returns the output of a command that must succeed."""
        launch = self.on_node("n1", *words)
        assert launch.finish(120) == 0, launch.output
        return launch.output

    def boot(self):
        folder = self.directory
        for name in ("state", *NODES):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        # No plugin uses cgroups, but slurmd exits if it has to detect their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        names = [f"{host.ipv4} {node}\n" for host, node in zip(self.hosts, NODES, strict=True)]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        subprocess.run(
            ["mungekey", "-c", "-k", folder / "munge.key"], env=self.environment, check=True
        )
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        self.on_node("n1", "munged", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.pid").exists)
        self.on_node("n1", "slurmctld", "-c")
        for node in NODES:
            self.on_node(node, "slurmd")
        wait_until(lambda: "idle n[1-2]" in self.run("sinfo", "--noheader"))

    def __exit__(self, *details):
        with self._scratch:
            super().__exit__(*details)
