"""Plans the candidates of `tune`, in child processes that are gone before anything is measured."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from distbench.common.console import say
from distbench.common.eta import time_left
from distbench.common.meter import Meter
from distbench.common.processes import usable_cpus
from distbench.config.command_line import Settings
from distbench.config.compose import load_group
from distbench.config.hardware import Hardware, parse_hardware
from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.jobs.checker import Checker
from distbench.jobs.points import compose_points
from distbench.results.plan import CANNOT_COMPILE, Plan
from distbench.search.request import Request

_MOST_CHILDREN = 8  # each takes about 0.4 GiB


class Planner:
    def __init__(self, request: Request, world_size: int, limit: int | None, measures: bool) -> None:
        self.world_size, self._request, self._limit, self._measures = world_size, request, limit, measures
        self._meter, self._count = Meter(), 0
        self._round: tuple[float, list[Future[Any]]] | None = None  # its start, and its groups
        self._threads = ThreadPoolExecutor(min(_MOST_CHILDREN, usable_cpus()))
        self._checkers = [Checker(request.files) for _ in range(_MOST_CHILDREN)]  # they start on demand
        self._idle, self._lock, self._closed = list(self._checkers), threading.Lock(), False

    def __enter__(self) -> "Planner":
        say("planning candidates")
        try:
            self.hardware = self._find_hardware()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._threads.shutdown(cancel_futures=True)
        for checker in self._checkers:
            checker.__exit__()

    def plan(self, settings: Settings, world_size: int | None = None) -> Plan:
        with self._lock:  # Hydra has global state
            if self._closed:
                raise KeyboardInterrupt
            [point] = compose_points([self._request.settings | settings], self._request.files)
            checker = self._idle.pop()
        try:
            plan = checker.ask(_plan, point.config, self.hardware, world_size or self.world_size)
        finally:
            self._idle.append(checker)
        if plan is None:
            raise BadInput(f"model={point.config.model.name} cannot be planned; `distbench plan` shows why")
        if CANNOT_COMPILE in plan.notes:
            raise BadInput(CANNOT_COMPILE)
        with self._lock:
            self._count += 1
            self._meter.say(f"planning candidates: {self._count} so far", self._time_left())
        return plan

    def map(self, function: Callable[[Any], Any], groups: Iterable[Any]) -> list[Any]:
        """Plans groups of candidates side by side. A search has one such round, or several if it climbs."""
        futures = [self._threads.submit(function, group) for group in groups]
        self._round = self._meter.elapsed_s, futures
        try:
            return [future.result() for future in futures]
        finally:
            self._round = None

    def _time_left(self) -> str:
        start_s, futures = self._round or (0.0, [])
        done = sum(future.done() for future in futures)
        left = time_left(self._meter.elapsed_s - start_s, done, len(futures))
        return left and f"{left} in this round"

    def _find_hardware(self) -> Hardware:
        hardware = self._idle[-1].ask(_hardware, self._request.config, self._request, self.world_size)
        if hardware is None:
            raise BadInput("torch cannot look at this machine; try `python -c 'import torch'`")
        if self._measures:
            # The plan then only orders the candidates, and any GPU's rates do for those that are unknown.
            known = {key: value for key, value in asdict(hardware).items() if value is not None}
            hardware = parse_hardware(load_group("hardware", "a100") | known)
        if self._limit is None or self._limit > hardware.usable_bytes:
            return hardware
        return replace(hardware, memory=str(self._limit), usable_memory=1)


def _hardware(_config: Config, request: Request, world_size: int) -> Hardware:
    return request.find_hardware(world_size)


def _plan(config: Config, hardware: Hardware, world_size: int) -> Plan:
    import torch

    from distbench.plan.estimate import make_plan

    torch.set_num_threads(1)  # the other cores are planning too
    return make_plan(config, hardware, world_size)
