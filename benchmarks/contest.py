"""Keeps several two-rank jobs alive and lets them take turns, one step each, so that drift cancels."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from socket import AF_UNIX, socket
from typing import Any

from paired import Cost, cost_of

from distbench.config.compose import load_config

HERE = Path(__file__).resolve().parent
RANKS = 2
WARMUP_STEPS = 3
_SHAPE = "device=cpu precision=fp32 batch_size=4 seq_len=256"
_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


def _sized(model: str, *sizes: int, names: str = _SIZES) -> list[str]:
    given = zip(names.split(), sizes, strict=True)
    return [f"model={model}", *_SHAPE.split(), *(f"model.config.{name}={size}" for name, size in given)]


WORKLOADS = {
    "reference": _sized("llama", 256, 688, 4, 4, 2, 32000),
    "blocks": _sized("llama", 512, 1376, 4, 8, 4, 2048),
}
# Other families, and the settings under which the other levers act. The peers run none of them.
MORE_WORKLOADS = {
    "t5": _sized("t5", 256, 1024, 2, 4, 8192, names="d_model d_ff num_layers num_heads vocab_size"),
    "mixtral": [*_sized("mixtral", 256, 688, 4, 4, 2, 8192), "model.config.output_router_logits=true"],
    "lora": [*WORKLOADS["blocks"], "lora.rank=16"],
    "bert": _sized("bert", 256, 1024, 4, 4, 30522, names=_SIZES.replace(" num_key_value_heads", "")),
    "short": ["model=llama", "device=cpu"],
    "accumulating": ["model=llama", "device=cpu", "grad_accum=4", "parallel.reshard_after_forward=false"],
}


@dataclass
class Contender:
    connections: list[Connection]

    def ask(self, request: str) -> Any:
        """The largest of the ranks' answers."""
        return max(self._answers(request))

    def step(self) -> Cost:
        return cost_of(self._answers("step"))

    def _answers(self, request: str) -> list[Any]:
        for connection in self.connections:
            connection.send(request)
        return [connection.recv() for connection in self.connections]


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
                    contender.step()
                yield contender
            finally:
                for connection in contender.connections:
                    connection.close()


@contextmanager
def contest(commands: dict[str, list[str]]) -> Iterator[dict[str, Contender]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(_started(command)) for name, command in commands.items()}
