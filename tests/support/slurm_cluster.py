"""A real two-node SLURM in a network namespace of its own, so that nothing listens beyond loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from launches import wait_for

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "unshare", "nsenter", "ip")
IS_ROOT = os.geteuid() == 0
UNSHARE = ("unshare", "--net", *(() if IS_ROOT else ("--map-current-user", "--keep-caps")))
NSENTER = ("nsenter", "--net", *(() if IS_ROOT else ("--user", "--preserve-credentials")))

# The second address is there because getaddrinfo ignores 127.0.0.1 when it asks whether IPv4 is up.
NETWORK = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo up && exec cat"
CONFIG = """\
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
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
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=4 Gres=gpu:1
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=4 Gres=gpu:1
PartitionName=main Nodes=ALL Default=YES
PartitionName=bench Nodes=ALL
"""


def why_unavailable():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"{', '.join(missing)} not found; launch/install-slurm installs SLURM"
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    return f"no network namespace: {trial.stderr.strip()}" if trial.returncode else None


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
def two_nodes():
    started = []
    # Not pytest's folder, since the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, open(f"{name}/daemons.log", "w") as log:
        home = Path(name)
        _write_files(home)
        try:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = subprocess.Popen([*UNSHARE, "sh", "-c", NETWORK], env={"PATH": PATH}, **pipes)
            started.append(holder)
            assert holder.stdout.readline() == b"up\n"
            variables = (f"PATH={PATH}", f"SLURM_CONF={home}/slurm.conf", "GLOO_SOCKET_IFNAME=lo")
            cluster = Cluster((*NSENTER, f"--target={holder.pid}", "env", *variables))

            def start(*command):
                started.append(
                    subprocess.Popen([*cluster.prefix, *command], stdout=log, stderr=log, cwd=home)
                )

            files = (
                f"--{kind}={home}/munge.{kind}" for kind in ("socket", "key-file", "pid-file", "seed-file")
            )
            start("munged", "--foreground", "--force", *files)
            wait_for((home / "munge.socket").exists, 60)
            start("slurmctld", "-D")
            start("slurmd", "-D", "-N", "node1")
            start("slurmd", "-D", "-N", "node2")
            try:
                wait_for(lambda: cluster.ask("sinfo", "-h", "-p", "main", "-o", "%t %D") == "idle 2", 60)
            except AssertionError:
                raise AssertionError((home / "daemons.log").read_text()) from None
            yield cluster
        finally:
            _end(started)


def _write_files(home):
    host = socket.gethostname().partition(".")[0]
    (home / "slurm.conf").write_text(CONFIG.format(host=host, user=getpass.getuser(), home=home))
    (home / "gres.conf").write_text("Name=gpu File=/dev/null\n")
    (home / "munge.key-file").touch(0o600)
    (home / "munge.key-file").write_bytes(os.urandom(128))
    for folder in ("state", "node1", "node2"):
        (home / folder).mkdir()


def _end(started):
    """Job steps detach from their daemon, so they are found by the namespace that was made for them."""
    if started and started[0].poll() is None:
        namespace = os.readlink(f"/proc/{started[0].pid}/ns/net")
        assert namespace != os.readlink("/proc/self/ns/net")
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                    process.kill()
    for process in started:
        process.kill()
        process.communicate()
