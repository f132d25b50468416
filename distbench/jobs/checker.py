"""Asks torch about devices and points, in a child process that is gone before anything is measured.

In the supervisor itself, torch would hold host memory and a CUDA context throughout the sweep.
"""

import importlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

from distbench.common.console import say
from distbench.common.meter import counting
from distbench.common.processes import usable_cpus
from distbench.config.command_line import ConfigFiles
from distbench.config.keys import what_is_measured
from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.jobs.points import Point, due_points, fewest_ranks, is_due, refusal, stored_result

_IMPORT_ALLOWANCE_S = 120
_CPU_RANKS = 2  # the fewest that shard; more would only divide the same memory bandwidth
MOST_RANKS_A_CORE = 4
_HARMLESS_RANKS = 8  # on any machine


class Checker:
    def __init__(self, files: ConfigFiles) -> None:
        self._config_dir = files.directory or ""
        self._child: tuple[subprocess.Popen[bytes], Connection, int] | None = None

    def __enter__(self) -> "Checker":
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            process, connection, lifeline = self._child
            process.kill()
            process.wait()
            connection.close()
            os.close(lifeline)
            self._child = None

    def count_devices(self, config: Config) -> int:
        """0 if the run is on the CPU."""
        devices = 0 if config.device == "cpu" else self.ask(_count_devices, config)
        if devices is None:
            raise BadInput(
                "torch cannot count the devices here; try `python -c 'import torch'`, or set nproc"
            )
        return devices

    def with_nproc(self, point: Point) -> Point:
        """One process for each GPU, or as many on a CPU as the mesh needs, unless the user chose."""
        if point.nproc:
            return point
        devices = self.count_devices(point.config)
        needed = fewest_ranks(point.config)
        if not devices and needed > max(_HARMLESS_RANKS, MOST_RANKS_A_CORE * usable_cpus()):
            problem = f"this mesh needs {needed:,} ranks, which are many for {usable_cpus()} core(s)"
            raise refusal(point.varied, f"{problem}; to start them all the same, add nproc={needed}")
        if not point.config.parallel.traits.communicates:
            return replace(point, nproc=needed)  # more would be unrelated copies
        return replace(point, nproc=devices or max(needed, min(_CPU_RANKS, usable_cpus())))

    def check(self, points: Sequence[Point], retry: bool, here: bool) -> list[Point]:
        """Returns the points that are due. Refuses one that cannot work, on this machine if `here`."""
        due, seen = due_points(points, retry), set()
        for point in counting("checking points", due, start_up=True):  # the first imports torch
            # No seed can make a point fail to load, so points that differ only in it are checked once.
            shape = repr([what_is_measured(asdict(point.config)) | {"seed": 0}, point.nproc, point.nodes])
            try:
                if shape not in seen and not self.ask(_prepare, point.config, point.nodes, point.nproc, here):
                    say(f"{point.label} did not load; it will run all the same, to record why")
            except BadInput as error:
                raise refusal(point.varied, error) from None
            seen.add(shape)
        self._warn_of_changed_files(points, retry)
        return due

    def _warn_of_changed_files(self, points: Sequence[Point], retry: bool) -> None:
        """Says if the results that a resumed sweep keeps were measured on other data or code than today's."""
        current: dict[str, dict[str, str]] = {}
        stale: dict[str, list[Point]] = {}
        for point in points:
            result, config = stored_result(point), point.config
            if not result or not result.digests or is_due(result, retry):
                continue
            files = repr([replace(config.model, config={}), config.data, config.task])
            if files not in current:
                current[files] = self.ask(_find_digests, config) or {}
            if changed := [n for n, now in current[files].items() if result.digests.get(n, now) != now]:
                stale.setdefault(", ".join(changed), []).append(point)
        for names, old in stale.items():
            say(
                f"warning: the digest of {names} has changed since {len(old)} finished point(s) ran, "
                f"such as {old[0].title}. Their results are kept; to measure them again, use a new output_dir"
            )

    def fetch_models(self, configs: Sequence[Config]) -> None:
        """Fills the hub's cache, which nodes without internet cannot do for themselves."""
        wanted = {
            repr([replace(config.model, config={}), config.data != "synthetic", config.task]): config
            for config in configs
            if config.model.hub and not os.path.isdir(config.model.hub)
        }
        for config in wanted.values():
            say(f"fetching {config.model.hub}, unless it is in the cache")
            if not self.ask(_fetch_model, config, patient=True):
                say(f"warning: {config.model.hub} could not be fetched here, so each run will try for itself")

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection, int]:
        (ours, theirs), (watched, lifeline) = Pipe(), os.pipe()
        passed = [theirs.fileno(), watched]
        # Not multiprocessing's own start, whose resource tracker would outlive the command.
        command = [sys.executable, "-m", "distbench.jobs.checker", *map(str, passed), self._config_dir]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed)
        theirs.close()
        os.close(watched)
        return process, ours, lifeline

    def ask(self, function: Callable[..., Any], config: Config, *more: object, patient: bool = False) -> Any:
        """None if the function failed, crashed or hung. If `patient`, it may take any time."""
        self._child = self._child or self._start()
        connection = self._child[1]
        try:
            connection.send((function, (config, *more)))
            if not connection.poll(None if patient else config.timeout + _IMPORT_ALLOWANCE_S):
                raise TimeoutError
            answer = connection.recv()
        except (EOFError, OSError):
            self.__exit__()
            return None
        if isinstance(answer, BadInput):
            raise answer
        return answer


def _end_with_command(lifeline: int) -> None:
    """The pipe closes however the command ends, even while this process is busy with a model."""
    os.read(lifeline, 1)
    os._exit(0)


def _serve(connection: Connection, lifeline: int, config_dir: str) -> None:
    threading.Thread(target=_end_with_command, args=(lifeline,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a model's prints must not mix with a job id
    ConfigFiles(config_dir).add_to_path()
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(function(*arguments))
        except BadInput as error:
            connection.send(BadInput(str(error)))
        except Exception:
            connection.send(None)


def _count_devices(config: Config) -> int:
    import torch

    from distbench.runtime.ranks import choose_device

    return 0 if choose_device(config.device, 0, 1).type == "cpu" else torch.accelerator.device_count()


def _prepare(config: Config, nodes: int, nproc: int, here: bool) -> bool:
    from distbench.runtime.ranks import Ranks, choose_device
    from distbench.workload.prepare import prepare

    if not here and config.device != "cpu":
        config = _without_gpu(config)
    if config.batch_size == "auto":  # the run plans it; every model takes two rows
        config = replace(config, batch_size=2)
    prepare(config, Ranks(0, nodes * nproc, nproc, choose_device(config.device, 0, nproc)))
    return True


def _fetch_model(config: Config) -> bool:
    from distbench.workload.prepare import fetch_model

    fetch_model(config)
    return True


def _find_digests(config: Config) -> dict[str, str]:
    from distbench.workload.digests import UNREADABLE, find_digests
    from distbench.workload.sources import module_of

    for function in filter(None, (config.model.build, config.model.batch)):
        # As in a run, since a module may extend the path that its own imports are found on.
        with suppress(Exception):
            importlib.import_module(module_of(function))
    return {name: digest for name, digest in find_digests(config).items() if digest != UNREADABLE}


def _without_gpu(config: Config) -> Config:
    """A login node has no GPU though its jobs do, so what needs one is left for them to check."""
    name = "inductor" if config.compile.name == "cudagraphs" else config.compile.name
    return replace(
        config,
        device="cpu",
        attention=config.attention if config.attention in ("eager", "sdpa") else "auto",
        parallel=replace(config.parallel, cpu_offload=False),
        compile=replace(config.compile, name=name, mode="default"),
    )


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
