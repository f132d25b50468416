"""Keeps several two-rank jobs alive and lets them take turns, one step each, so that drift cancels."""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from socket import AF_UNIX, socket
from statistics import median
from typing import Any

from distbench.config.compose import load_config
from distbench.results.stats import speedup_interval

HERE = Path(__file__).resolve().parent
RANKS = 2
WARMUP_STEPS = 3
_ORDER = random.Random(0)
_SHAPE = "model=llama device=cpu precision=fp32 batch_size=4 seq_len=256"
_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


def _llama(*sizes: int) -> list[str]:
    return [*_SHAPE.split(), *(f"model.config.{k}={v}" for k, v in zip(_SIZES.split(), sizes, strict=True))]


WORKLOADS = {"reference": _llama(256, 688, 4, 4, 2, 32000), "blocks": _llama(512, 1376, 4, 8, 4, 2048)}


@dataclass
class Contender:
    connections: list[Connection]

    def ask(self, request: str) -> Any:
        """The largest of the ranks' answers."""
        for connection in self.connections:
            connection.send(request)
        return max(connection.recv() for connection in self.connections)


def ours(*overrides: str) -> list[str]:
    return [sys.executable, str(HERE / "contenders" / "ours.py"), *overrides]


def peer(loop: str, workload: Sequence[str]) -> list[str]:
    """Each peer gets an environment of its own, with the same pinned torch and transformers."""
    packages = ["accelerate==1.16.0"] if loop == "accelerate" else []
    home = HERE.parent / f".venv-{'accelerate' if packages else 'plain'}"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        pins = f"--constraint={HERE.parent / 'constraints.txt'}"
        subprocess.run(
            [home / "bin/pip", "install", "-q", pins, "torch", "transformers", *packages], check=True
        )
        (home / "ready").touch()
    config = load_config(workload)
    shape = [json.dumps(config.model.config), str(config.batch_size), str(config.seq_len)]
    return [str(home / "bin/python"), str(HERE / "contenders" / "peer.py"), loop, *shape]


@contextmanager
def _started(command: list[str]) -> Iterator[Contender]:
    python, *script = command
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]
    with tempfile.TemporaryDirectory() as scratch, socket(AF_UNIX) as listener:
        listener.bind(f"{scratch}/socket")
        listener.listen()
        listener.settimeout(1)
        environment = {**os.environ, "CONTEST_SOCKET": f"{scratch}/socket", "OMP_NUM_THREADS": "1"}
        environment["PYTHONPATH"] = str(HERE)
        with subprocess.Popen([*torchrun, *script], env=environment) as process:
            contender = Contender([])
            try:
                while len(contender.connections) < RANKS:
                    if process.poll() is not None:
                        sys.exit(f"{script[0]} ended before its first step")
                    try:
                        contender.connections.append(Connection(listener.accept()[0].detach()))
                    except TimeoutError:
                        continue
                assert contender.ask("world_size") == RANKS
                for _ in range(WARMUP_STEPS):
                    contender.ask("step")
                yield contender
            finally:
                for connection in contender.connections:
                    connection.close()


@contextmanager
def contest(commands: dict[str, list[str]]) -> Iterator[dict[str, Contender]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(_started(command)) for name, command in commands.items()}


def alternate(steps: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each round has another order, which is the same in every rank."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name in _ORDER.sample(list(steps), len(steps)):
            samples[name].append(steps[name]())
    return samples


def ratio(over: Sequence[float], under: Sequence[float]) -> str:
    low, high = speedup_interval(over, under)
    return f"{median(over) / median(under):.3f} (95%: {low:.3f} to {high:.3f})"
