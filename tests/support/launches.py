"""Starts distbench as a user would, in a folder of its own, and finds what it leaves running."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

LIMIT_S = 400
DISTBENCH = (sys.executable, "-m", "distbench.cli")
ONE_PROCESS = (sys.executable, "-m", "distbench")
FAULTY = (
    "model=custom",
    "model.build=faulty_model.build",
    "model.batch=faulty_model.batch",
    "model.wrap=[Block]",
    "batch_size=2",
    "seq_len=4",
    "device=cpu",
    "compile=none",
    "accuracy=false",
    "steps=20",
    "wandb.mode=disabled",
)


def torchrun(nproc):
    options = ("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={nproc}")
    return (sys.executable, "-m", "torch.distributed.run", *options, "-m", "distbench")


def fault(name, *ranks):
    return f"model.config.fault={name}", f"model.config.ranks=[{','.join(map(str, ranks or [0]))}]"


def wait_for(condition, limit_s=LIMIT_S):
    end = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.2)
    return value


def processes_in(folder):
    """Each launch has its own working folder, which all that it starts inherits."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(folder) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def read_record(folder):
    """As it is on disk, without load_result's help."""
    return json.loads((folder / "result.json").read_text())


class Launch:
    def __init__(self, folder, *command, **environment):
        folder.mkdir(exist_ok=True)
        self.folder, self._log = folder, folder / "terminal.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def await_fault(self, rank=0):
        """The process id of the rank, once its fault has begun."""
        marker = self.folder / f"fault-rank{rank}"
        wait_for(lambda: self.process.poll() is not None or (marker.exists() and marker.read_text()))
        assert marker.exists(), self._log.read_text()
        return int(marker.read_text())

    def finish_alone(self):
        """Waits for the command, and leaves alone the SLURM job that it made."""
        self.code, self.output = self.process.wait(LIMIT_S), self._log.read_text()
        return self

    def finish(self, linger_s=0):
        """`linger_s` is for the watchdog, where the process that the user started was itself killed."""
        try:
            self.code = self.process.wait(LIMIT_S)
            with suppress(AssertionError):
                wait_for(lambda: not processes_in(self.folder), linger_s)
        finally:
            self.ended, self.output = time.time(), self._log.read_text()
            self.left = processes_in(self.folder)
            for process in self.left:
                with suppress(psutil.Error):
                    process.kill()
        return self

    @property
    def record(self):
        return read_record(self.folder / "out")

    @property
    def seconds_after_fault(self):
        return self.ended - max(marker.stat().st_mtime for marker in self.folder.glob("fault-rank*"))


def run_together(scenarios, root, at_once):
    """Most of a fault is waiting. Returns a function that gives a scenario's outcome, or raises its error."""
    with ThreadPoolExecutor(at_once) as pool:
        futures = {name: pool.submit(scenario, root / name) for name, scenario in scenarios.items()}
    return lambda name: futures[name].result()


def selected(scenarios, request):
    """Those that the chosen tests take as their `name`, so that running one test starts only its own."""
    tests = [item for item in request.session.items if hasattr(item, "callspec")]
    names = [test.callspec.params.get("name") for test in tests]
    return {name: scenario for name, scenario in scenarios.items() if name in names}
