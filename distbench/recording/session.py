"""One recording on one rank: its warm-up, which looks at the job, and then its timed steps."""

import copy
import itertools
import os
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distbench.common.secrets import redact
from distbench.compile.found import graphs_so_far, watch_calls
from distbench.errors import is_out_of_memory
from distbench.guard.job import MOST_TRACEBACK_CHARACTERS
from distbench.live.twin import keeping_random_state
from distbench.measure.peak import own_rate
from distbench.recording import memory
from distbench.recording.exchange import Exchange, Report
from distbench.recording.faults import Uncounted, cause_of, tell_fault
from distbench.recording.figures import add_figures
from distbench.recording.flops import Calls, Prices, find_prices
from distbench.recording.keeper import Keeper
from distbench.recording.label import Label, read_label, stock_twin
from distbench.recording.tape import Clock, Tape, clock_for
from distbench.recording.work import Work, count, micro_batches
from distbench.results.owner import this_process
from distbench.results.record import Accuracy, Failure, ModelFacts, Recording, Result, Status
from distbench.runtime.environment import own_environment, own_place
from distbench.runtime.precision import tf32_flags

_UNCHECKED = "it is a recording of your own job, which distbench measures and does not check"
_DRAIN_S = 5  # for the steps that a GPU has yet to finish
_numbers = itertools.count()


class Session:
    """Its methods may raise. The Recorder keeps that from the training."""

    def __init__(
        self, model: nn.Module, config: dict[str, Any], keys: tuple[str, ...], output_dir: str | None
    ) -> None:
        rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        self._model, self._warmup, self._start = model, config["warmup"], time.monotonic()
        self._exchange = Exchange(next(_numbers), rank, world_size)
        self._first = Result(
            config=config,
            model=ModelFacts(config["model"]["name"]),
            phase="training",
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            arguments=list(keys),
            environment={"world_size": world_size},
            accuracy=Accuracy("unchecked", notes=[_UNCHECKED]),
            recording=Recording(),
            owner=this_process(),
        )
        self._own, self._tape = Report(), Tape(Clock(torch.device("cpu")))
        self._label: Label | None = None
        self._prices: Prices | None = None
        self._steps = self._graphs = 0
        self._calls, self._is_traced = Calls("cpu"), False
        self._unwatch: Callable[[], None] | None = None
        self._profiled: memory.CpuStep | None = None
        self._batches: list[Any] = []
        self._works: list[Work | None] = []
        self._began = self._idle_from = None
        self.keeper = Keeper(self._exchange, self._report, self._compose, output_dir)

    def start(self) -> None:
        self._exchange.find_store()
        self._try("what the model is", self._read_label)
        self._tape = Tape(clock_for(self._device))
        self.keeper.start()

    @property
    def _device(self) -> torch.device:
        return self._label.device if self._label else next(self._model.parameters()).device

    def begin(self) -> None:
        if self._steps < self._warmup:
            self._begin_warming()
        self._works = []
        self._began = self._tape.clock.mark()

    def add(self, batch: Any) -> None:
        parts = micro_batches(batch)
        self._works += map(count, parts)
        if self._steps == 0:
            self._batches += parts

    def end(self) -> None:
        if self._began is None:
            return
        began, self._began, now = self._began, None, self._tape.clock.mark()
        if self._steps < self._warmup:
            self._end_warming()
            now = self._tape.clock.mark()
        else:
            self._tape.add(self._idle_from, began, now, self._works)
        self._steps, self._idle_from = self._steps + 1, now

    def drop(self) -> None:
        """Forgets a step that raised. The loop may well go on."""
        self._began, self._batches = None, []
        self._stop_looking()
        self.skip_gap()

    def skip_gap(self) -> None:
        self._idle_from = self._tape.clock.mark()

    def _begin_warming(self) -> None:
        self._exchange.find_store()
        if self._steps == 0:
            self._stop_looking()
            self._try("what the model is", self._read_label)  # it may have moved to its device only now
            self._tape, self._calls = Tape(clock_for(self._device)), Calls(self._device.type)
            self._graphs, self._unwatch = graphs_so_far(), watch_calls(self._model, self._calls.see)
        if self._steps == self._warmup - 1 and self._device.type == "cpu":
            self._try("peak memory", self._begin_profile)

    def _begin_profile(self) -> None:
        if memory.is_profiled():
            raise Uncounted("on a CPU it takes a profiler, and the job has one of its own")
        self._profiled = memory.CpuStep(self._model)

    def _stop_looking(self) -> None:
        unwatch, profiled, self._unwatch, self._profiled = self._unwatch, self._profiled, None, None
        if unwatch:
            unwatch()
        if profiled:
            self._own.peak_memory_bytes = self._try("peak memory", profiled.end)

    def _end_warming(self) -> None:
        self._stop_looking()
        if self._steps == 0:
            self._is_traced = not self._calls.count and graphs_so_far() > self._graphs
        self._try("what the model is", self._read_label)
        if self._steps == 0:
            self._look_at_first_step()
        if self._steps == self._warmup - 1:
            self._graphs = graphs_so_far()
            if self._device.type == "cuda":  # so that loading and compiling do not count
                torch.cuda.reset_peak_memory_stats(self._device)

    def _look_at_first_step(self) -> None:
        label, device = self._label, self._device
        if label and label.products:
            self._own.peak_rate = self._try("the device's peak", own_rate, device, label.products)
        if device.type == "cuda":
            self._first.environment = self._first.environment | {"tf32": tf32_flags()}
        if self._calls.count > len(self._batches) == 1 and isinstance(self._batches[0], list):
            self._first.notes.append("a list of tensors counts as one batch; give micro-batches as dicts")
        if self._exchange.rank == 0:
            self._prices = self._try("FLOPs and MFU", self._find_prices)
        self._batches, self._calls.by_shape = [], {}

    def _find_prices(self) -> Prices:
        with keeping_random_state(self._device):
            return find_prices(stock_twin(self._model), self._calls, self._batches, self._works)

    def _read_label(self) -> None:
        name, world_size = self._first.model.name, self._exchange.world_size
        label = read_label(self._model, name, world_size, self._calls.autocast, self._is_traced)
        if self._label is None or label.device != self._label.device:
            self._first.environment = self._first.environment | own_environment(label.device)
            self._own.place = list(own_place(label.device))
        self._own.structure, self._own.local_parameters = label.structure, label.sharding.local_parameters
        self._label = label

    def _try(self, what: str, action: Callable[..., Any], *arguments: Any) -> Any:
        """A figure that cannot be had leaves the others."""
        try:
            return action(*arguments)
        except Exception as error:
            if (note := f"the recorder could not tell {what}: {cause_of(error)}") not in self._first.notes:
                self._first.notes.append(note)
            return None

    def give_up(self, error: Exception) -> None:
        stopped = f"stopped after {self._steps:,} step(s)"
        self._own.fault = f"{stopped}: {cause_of(error)}"
        tell_fault(stopped, error)
        self._stop_looking()

    def close(self, error: BaseException | None) -> None:
        self._try("the last steps", self._finish_steps, error is None)
        self.keeper.end(*self._verdict(error))

    def _finish_steps(self, is_good: bool) -> None:
        self._stop_looking()
        self._exchange.find_store()
        deadline = time.monotonic() + _DRAIN_S * is_good
        while not self._tape.settle() and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._label and (seen := self._label.compile) and self._steps >= self._warmup:
            self._label = replace(
                self._label, compile=replace(seen, recompiles=graphs_so_far() - self._graphs)
            )
        if is_good and self._steps <= self._warmup and not self._own.fault:
            self._first.notes.append(
                f"nothing was timed: {self._steps} step(s) ran, and the first {self._warmup} warm up"
            )

    def _verdict(self, error: BaseException | None) -> tuple[Status, Failure | None]:
        if (
            error is None
            or isinstance(error, GeneratorExit)
            or (isinstance(error, SystemExit) and not error.code)
        ):
            return "unchecked", None
        crash: Status = "fail_to_run" if self._label and self._label.compile else "eager_fail_to_run"
        status: Status = (
            "OOM" if is_out_of_memory(error) else crash if isinstance(error, Exception) else "killed"
        )
        told = {
            "message": f"{type(error).__name__}: {error}",
            "trace": "".join(traceback.format_exception(error)),
        }
        told = redact(told, self._first.config)  # before any cut can leave half of a secret
        phase = f"in step {self._steps + 1:,}"
        return status, Failure(
            self._exchange.rank, told["message"][:2000], phase, told["trace"][-MOST_TRACEBACK_CHARACTERS:]
        )

    def _report(self) -> Report:
        """The keeper's thread calls this one and the next."""
        tape = self._tape
        report = replace(self._own, totals=list(tape.totals), shape=list(tape.shape), samples=tape.samples())
        if self._label and self._label.device.type == "cuda" and report.total("index"):
            # The job may reset them too.
            now, own = memory.allocator_peaks(self._label.device), self._own
            report.peak_memory_bytes = own.peak_memory_bytes = max(now[0], own.peak_memory_bytes or 0)
            report.reserved_memory_bytes = own.reserved_memory_bytes = max(
                now[1], own.reserved_memory_bytes or 0
            )
        return report

    def _compose(self, reports: dict[int, Report]) -> Result:
        result = copy.deepcopy(self._first)
        result.seconds = time.monotonic() - self._start
        if self._label:
            add_figures(result, self._label, self._prices, reports)
        return result
