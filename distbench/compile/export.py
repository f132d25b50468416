"""The exported back ends: forward as a pure function of tensors, run by AOTInductor or ONNX Runtime.

A program is exported at the first call of each form, as dynamo would compile it. So generation gets one
for prefill and one for decoding. The KV cache goes in as tensors and comes out as new ones.
"""

import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distbench.compile.flatten import flatten, unflatten
from distbench.config.schema import CompileConfig
from distbench.errors import BadInput

Runner = Callable[[list[Tensor]], Sequence[Tensor]]
_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def check_exporter(name: str, device: torch.device, precision: str) -> None:
    if name != "onnx":
        return
    if not all(map(importlib.util.find_spec, _ONNX_PACKAGES)):
        raise BadInput(f"compile=onnx needs the onnx extra: pip install {' '.join(_ONNX_PACKAGES)}")
    if device.type != "cpu" or precision != "fp32":
        raise BadInput(
            "compile=onnx uses ONNX Runtime's CPU provider, so it needs device=cpu and precision=fp32"
        )


@dataclass(frozen=True)
class Program:
    inputs: Any  # the outline of the arguments
    shapes: list[tuple[int | None, ...]]  # None for a dimension that may vary
    outputs: Any
    passed_on: dict[int, int]  # outputs that are inputs, untouched, such as the cross-attention cache
    run: Runner

    def takes(self, tensors: list[Tensor], outline: Any) -> bool:
        return outline == self.inputs and all(
            tensor.dim() == len(shape)
            and all(size in (None, found) for size, found in zip(shape, tensor.shape, strict=True))
            for tensor, shape in zip(tensors, self.shapes, strict=True)
        )

    def call(self, tensors: list[Tensor]) -> Any:
        computed = list(self.run([tensor.contiguous() for tensor in tensors]))
        for position, source in self.passed_on.items():
            computed.insert(position, tensors[source])
        return unflatten(computed, self.outputs)


class _Pure(nn.Module):
    def __init__(self, module: nn.Module, forward: Callable[..., Any], outline: Any) -> None:
        super().__init__()
        self.module = module  # so that export finds the weights
        self.call, self.outline = forward, outline
        self.passed_on: dict[int, int] = {}

    def trace(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], Any]:
        copies = [tensor.clone() for tensor in tensors]  # a static cache is updated in place
        args, kwargs = unflatten(copies, self.outline)
        return copies, *flatten(self.call(*args, **kwargs))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = self.trace(tensors)[1]
        return tuple(output for position, output in enumerate(outputs) if position not in self.passed_on)


def export(
    module: nn.Module,
    forward: Callable[..., Any],
    tensors: list[Tensor],
    outline: Any,
    settings: CompileConfig,
) -> Program:
    pure = _Pure(module, forward, outline).eval()
    # Distinct tensors, since export would take two arguments that alias for one.
    examples = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
    copies, outputs, output_outline = pure.trace(examples)
    untouched = {id(copy): index for index, copy in enumerate(copies) if copy._version == 0}
    pure.passed_on = {place: untouched[id(out)] for place, out in enumerate(outputs) if id(out) in untouched}

    auto = torch.export.Dim.AUTO
    varying = tuple({dim: auto for dim, size in enumerate(example.shape) if size > 1} for example in examples)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory(prefix="distbench-export-") as scratch:
        warnings.simplefilter("ignore")
        exported = torch.export.export(
            pure, examples, dynamic_shapes=(varying,) if settings.dynamic else None
        )
        nodes = [node for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]
        # What export could not keep variable, it has fixed.
        shapes = [
            tuple(int(s) if str(s).isdigit() else None for s in node.meta["val"].shape) for node in nodes
        ]
        run = (_aoti if settings.name == "aoti" else _onnx)(exported, Path(scratch), settings)
    return Program(outline, shapes, output_outline, pure.passed_on, run)


def _aoti(exported: torch.export.ExportedProgram, scratch: Path, settings: CompileConfig) -> Runner:
    package = torch._inductor.aoti_compile_and_package(
        exported, package_path=str(scratch / "model.pt2"), inductor_configs={"freezing": settings.freezing}
    )
    loaded = torch._inductor.aoti_load_package(package)
    return lambda tensors: loaded(*tensors)


def _onnx(exported: torch.export.ExportedProgram, scratch: Path, settings: CompileConfig) -> Runner:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the torchvision operators it lacks
    names = [f"input_{index}" for index in range(len(exported.graph_signature.user_inputs))]
    torch.onnx.export(exported, f=scratch / "model.onnx", input_names=names, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    # Idle threads would otherwise spin on the cores that the eager arm is about to use.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = onnxruntime.InferenceSession(
        scratch / "model.onnx", options, providers=["CPUExecutionProvider"]
    )
    used = {entry.name: names.index(entry.name) for entry in runtime.get_inputs()}

    def run(tensors: list[Tensor]) -> list[Tensor]:
        arrays = runtime.run(None, {name: tensors[index].numpy() for name, index in used.items()})
        return [torch.from_numpy(array) for array in arrays]

    return run
