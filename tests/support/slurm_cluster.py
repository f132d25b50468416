"""A real SLURM on two hosts of its own, so that nothing listens where the machine can be reached."""

import getpass
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from hosts import PATH, two_hosts
from launches import wait_for

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun")
# node2 is alone on the second host. node3 and node4 are for jobs that need a node to themselves.
CONFIG = """\
ClusterName=loopback
SlurmctldHost=first-host({first})
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerNode=1000
MaxArraySize=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=64000 Gres=gpu:a100:2
NodeName=node1 NodeAddr={first} Port=7001
NodeName=node2 NodeAddr={second} Port=7002
NodeName=node3 NodeAddr={first} Port=7003
NodeName=node4 NodeAddr={first} Port=7004
PartitionName=main Nodes=node[1-2] Default=YES
PartitionName=bench Nodes=node[1-2]
PartitionName=whole Nodes=node3
PartitionName=low Nodes=node4 PriorityTier=1 GraceTime=3600
PartitionName=urgent Nodes=node4 PriorityTier=2
"""


@dataclass
class Cluster:
    prefix: tuple[str, ...]  # runs a command on the login node

    def ask(self, *command):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True).stdout.strip()

    def await_job(self, job):
        wait_for(lambda: job not in self.ask("squeue", "--noheader", "--format=%F").split())

    def facts(self, job):
        return dict(word.partition("=")[::2] for word in self.ask("scontrol", "show", "job", job).split())


@contextmanager
def running_cluster():
    # Not pytest's folder, since the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as stack:
        home, daemons = Path(name), stack.enter_context(ExitStack())
        log = stack.enter_context((home / "daemons.log").open("w"))
        first, second = stack.enter_context(two_hosts())
        _write_files(home, first.address, second.address)
        variables = ("env", f"PATH={PATH}", f"SLURM_CONF={home}/slurm.conf")

        def start(host, *command):
            daemon = subprocess.Popen([*host.prefix, *variables, *command], stdout=log, stderr=log, cwd=home)
            daemons.callback(daemon.wait)  # once the hosts have gone

        files = (f"--{kind}={home}/munge.{kind}" for kind in ("socket", "key-file", "pid-file", "seed-file"))
        start(first, "munged", "--foreground", "--force", *files)
        wait_for((home / "munge.socket").exists, 60)
        start(first, "slurmctld", "-D")
        for number in (1, 2, 3, 4):
            start(second if number == 2 else first, "slurmd", "-D", "-N", f"node{number}")
        cluster = Cluster((*first.prefix, *variables))
        try:
            wait_for(lambda: cluster.ask("sinfo", "-h", "-o", "%t %D") == "idle 4", 60)
        except AssertionError:
            raise AssertionError((home / "daemons.log").read_text()) from None
        yield cluster


def _write_files(home, first, second):
    (home / "slurm.conf").write_text(
        CONFIG.format(first=first, second=second, user=getpass.getuser(), home=home)
    )
    (home / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/null\nName=gpu Type=a100 File=/dev/zero\n")
    (home / "munge.key-file").touch(0o600)
    (home / "munge.key-file").write_bytes(os.urandom(128))
    for folder in ("state", "node1", "node2", "node3", "node4"):
        (home / folder).mkdir()
