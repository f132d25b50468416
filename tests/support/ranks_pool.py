"""Real gloo ranks that stay up between tests, since each launch costs seconds of imports."""

import gc
import multiprocessing
import os
import socket
import tempfile
import traceback
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

CALL_LIMIT_S = 400
TINY = ("size=tiny", "device=cpu", "compile=aot_eager", "steps=2", "warmup=0", "wandb.mode=disabled")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(connection, rank, size, device):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(connection.recv()),
    )
    if size > 2:
        os.nice(5)  # so many ranks would starve a test of timings in the suite's other half
    import loaded_rank  # noqa: F401
    from shortcuts import remember_compositions

    from distbench.measure import peak
    from distbench.runtime.ranks import join

    peak._PROBE_SECONDS = 0.02  # no test depends on the rate, and a hundred runs measure it
    remember_compositions()
    ranks = join(device, CALL_LIMIT_S)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            connection.send((True, function(ranks, *arguments)))
        except BaseException:
            connection.send((False, traceback.format_exc()))
        gc.collect()
        gc.freeze()  # what this call has imported


def run_benchmark(ranks, overrides):
    """The stored result of one whole benchmark."""
    from distbench.benchmark import benchmark
    from distbench.config.compose import load_config
    from distbench.errors import InvalidRun
    from distbench.guard.job import Job, first_record
    from distbench.results import load_result

    parent = os.environ.get("DISTBENCH_TEST_RUNS")
    folder = ranks.gather(tempfile.mkdtemp(dir=parent) if ranks.rank == 0 else None)[0]
    config = load_config([f"output_dir={folder}", *overrides])
    job = Job(first_record(config, overrides, ranks.world_size), Path(config.output_dir), ranks.rank)
    job.folder.mkdir(parents=True, exist_ok=True)
    try:
        benchmark(config, ranks, job)
    except InvalidRun as error:
        job.result.status, job.result.error = job.explain(error)
    job.save()
    job.close()
    return load_result(job.folder) if ranks.rank == 0 else None


@contextmanager
def without_memory_probe():
    """It takes most of a tiny run, and on a busy machine further steps, which would move the later losses."""
    from distbench.measure import memory

    with mock.patch.object(memory, "_cpu_peak", lambda *_: None):
        yield


def run_for_losses(ranks, overrides):
    with without_memory_probe():
        return run_benchmark(ranks, [*TINY, *overrides])


class RanksPool:
    def __init__(self, size, device="cpu"):
        self.size, self.device = size, device
        self.processes, self.connections = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def call(self, function, *arguments):
        """Runs the top-level `function(ranks, *arguments)` on every rank, and returns what each gave."""
        if not self.processes:
            self._start()
        for connection in self.connections:
            connection.send((function, arguments))
        answers = {}
        try:
            while waiting := [c for c in self.connections if c not in answers]:
                ready = wait(waiting, CALL_LIMIT_S)
                assert ready, f"{len(waiting)} rank(s) hung"
                for connection in ready:
                    succeeded, answers[connection] = connection.recv()
                    assert succeeded, f"rank {self.connections.index(connection)}: {answers[connection]}"
        except BaseException:
            self.close()  # the others may be waiting in a collective
            raise
        return [answers[connection] for connection in self.connections]

    def benchmark(self, *overrides):
        """A whole benchmark of a tiny model, unless the overrides say otherwise."""
        return self.call(run_benchmark, [*TINY, f"device={self.device}", *overrides])[0]

    def train(self, *overrides):
        """The same without memory figures, for comparing the losses of two runs."""
        return self.call(run_for_losses, overrides)[0]

    def _start(self):
        # An import may touch CUDA, which no forked process could then use.
        context = multiprocessing.get_context("forkserver" if self.device == "cpu" else "spawn")
        context.set_forkserver_preload(["loaded_rank"])
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.size, self.device))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.connections.append(ours)
        port = free_port()  # only now, so that no other process has seconds in which to take it
        for connection in self.connections:
            connection.send(port)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []


def cpu_ranks(world_size, rank=0):
    """Ranks with no process group, which is enough to prepare a workload."""
    import torch

    from distbench.runtime.ranks import Ranks

    return Ranks(rank, world_size, world_size, torch.device("cpu"))


def custom(build, batch="batch"):
    """The overrides for a module of custom_models.py."""
    paths = (f"model.build=custom_models.{build}", f"model.batch=custom_models.{batch}")
    return ("model=custom", "size=full", "seq_len=8", *paths)


@contextmanager
def live(ranks, overrides):
    """The sharded model and its workload, inside a rank."""
    from distbench.compile.compiler import compiling
    from distbench.config.compose import load_config
    from distbench.workload.assemble import build_model
    from distbench.workload.prepare import prepare

    config = load_config([*TINY, "compile=none", *overrides])
    workload = prepare(config, ranks)
    with compiling(config.compile, blocks=4) as compiler:
        yield build_model(workload, compiler), workload
