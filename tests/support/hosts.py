"""Two hosts in one machine: network namespaces with their own host names, which resolve nowhere."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
IS_ROOT = os.geteuid() == 0
UNSHARE = ("unshare", "--net", "--uts", *(() if IS_ROOT else ("--map-current-user", "--keep-caps")))
NSENTER = ("nsenter", "--net", "--uts", *(() if IS_ROOT else ("--user", "--preserve-credentials")))

# Two cables join the hosts, so that a test can tell which one is used. Nothing leads out of them.
NETWORK = """
set -e
unshare --net --uts sh -c 'hostname second-host && exec sleep infinity' &
there="nsenter --net --uts --target=$!"
until [ "$($there hostname)" = second-host ]; do sleep 0.05; done
hostname first-host
ip link set lo up
$there ip link set lo up
for cable in spare:198.51.100 main:192.0.2; do
    name=${cable%:*}0 network=${cable#*:}
    ip link add name $name type veth peer name $name netns $!
    ip address add $network.1/24 dev $name
    $there ip address add $network.2/24 dev $name
    ip link set $name up
    $there ip link set $name up
done
echo $!
exec cat
"""


@dataclass
class Host:
    prefix: tuple[str, ...]  # runs a command there
    address: str
    spare_address: str


def require(*programs):
    """Skips the test without these programs or a network namespace. In CI, it fails instead."""
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    if missing := [
        name for name in (*programs, "unshare", "nsenter", "ip") if not shutil.which(name, path=PATH)
    ]:
        stop(f"{', '.join(missing)} not found; launch/install-slurm installs SLURM and ip")
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    if trial.returncode:
        stop(f"no network namespace: {trial.stderr.strip()}")


@contextmanager
def two_hosts():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*UNSHARE, "sh", "-c", NETWORK], env={"PATH": PATH}, **pipes) as holder:
        holders = holder.pid, int(holder.stdout.readline())
        namespaces = {os.readlink(f"/proc/{pid}/ns/net") for pid in holders}
        assert len(namespaces - {os.readlink("/proc/self/ns/net")}) == 2
        try:
            yield [
                Host((*NSENTER, f"--target={pid}"), f"192.0.2.{number}", f"198.51.100.{number}")
                for number, pid in enumerate(holders, 1)
            ]
        finally:
            _end_all_in(namespaces)


def _end_all_in(namespaces):
    """Job steps detach from their daemon, so they are found by the namespaces that were made for them."""
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.readlink(f"/proc/{process.pid}/ns/net") in namespaces:
                process.kill()
