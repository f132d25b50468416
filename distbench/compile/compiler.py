"""Compiles modules in place and counts what really runs. Most private APIs of the compiler are here."""

import importlib
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor
import torch._inductor.config
from torch import nn
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch._dynamo.utils import counters, graph_break_reasons, guard_failures

from distbench.compile.cuda_graphs import GraphCounts, counting
from distbench.compile.export import Program, check_exporter, export
from distbench.compile.flatten import flatten
from distbench.compile.recomputation import recomputing_pointwise
from distbench.compile.router_logits import collects_router_logits, with_plain_collector
from distbench.config.schema import CUDA_GRAPH_MODES, EXPORTED, CompileConfig
from distbench.errors import BadInput, InvalidRun, first_line, unknown
from distbench.models.layout import encoder_paths
from distbench.results.record import Compilation

# Blocks share their code, and dynamo's limit is per code object: each variant of a block (encoder,
# decoder, dropout on or off, frozen weights) uses up one of the default 8.
_RECOMPILES_A_BLOCK = 8
_DYNAMO_NAMES = {"xla": "openxla"}
_NOT_THE_MODELS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_OTHER_SHAPE = re.compile("(size|stride) mismatch")


def check_backend(settings: CompileConfig, device: torch.device, precision: str) -> None:
    if settings.name in ("none", *EXPORTED):
        return check_exporter(settings.name, device, precision)
    if settings.name == "xla":
        return _load_xla(device)
    # Listing them imports them all.
    if settings.name != "inductor" and settings.name not in torch.compiler.list_backends(exclude_tags=()):
        offered = ["aot_eager", "eager", "none", *EXPORTED, *torch.compiler.list_backends()]
        raise unknown("compile back end", settings.name, offered)
    if device.type != "cuda" and (settings.mode == "reduce-overhead" or settings.name == "cudagraphs"):
        raise BadInput(f"CUDA graphs need a CUDA device, and this run is on {device.type}")


def _load_xla(device: torch.device) -> None:
    if device.type != "cpu":
        raise BadInput("compile=xla needs device=cpu")
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    try:
        importlib.import_module("torch_xla")
    except ImportError as error:
        raise BadInput(
            "compile=xla needs torch-xla, in an environment of its own: "
            "pip install torch==2.9.0 torch_xla==2.9.0 (see docs/generation.md)"
        ) from error
    warnings.filterwarnings("ignore", message="Found tensor with shape .* on cpu")


def asks_for_cuda_graphs(settings: CompileConfig) -> bool:
    return settings.mode in CUDA_GRAPH_MODES or settings.name == "cudagraphs"


def uses_cuda_graphs(settings: CompileConfig, device: torch.device) -> bool:
    return device.type == "cuda" and asks_for_cuda_graphs(settings)


def resolve_settings(settings: CompileConfig, generates: bool, device: torch.device) -> CompileConfig:
    if settings.decompose_mm and device.type != "cpu":
        raise BadInput("compile.decompose_mm is for device=cpu")
    if settings.decompose_mm is not None:
        return settings
    pays = generates and (settings.name, device.type) == ("inductor", "cpu")
    return replace(settings, decompose_mm=True) if pays else settings


def _inductor_options(settings: CompileConfig) -> dict[str, Any]:
    options = dict(torch._inductor.list_mode_options(settings.mode, settings.dynamic))
    if settings.cpp_wrapper:
        options["cpp_wrapper"] = True
    if settings.decompose_mm:
        # Decoding one row is bound by memory, which a generated reduction streams faster than BLAS does.
        options["post_grad_fusion_options"] = {"decompose_mm_pass": {}}
    return options


@dataclass
class Compiler:
    settings: CompileConfig
    graphs: int = 0  # compiled so far
    calls: int = 0  # executions of those graphs
    scope: str | None = None
    in_compiled_arm: bool = False
    any_length: bool = False  # the first graph is static, and a second length brings one that takes all
    fell_back: set[str] = field(default_factory=set)  # modules that ran no graph in a compiled arm
    ragged: bool = False  # batches of one seq_len have differed in shape
    checkpoint_file: str | None = None  # where the frames begin that dynamo compiles whole or not at all
    cuda_graphs: GraphCounts = field(default_factory=GraphCounts)
    _programs: dict[tuple[str, int], list[Program]] = field(default_factory=dict)
    # One object for all blocks, since dynamo reuses a graph only for the same back end.
    _backends: dict[bool, Callable[..., Any]] = field(default_factory=dict)

    def apply(
        self, module: nn.Module, blocks: list[str], generates: bool = False, recomputes: bool = False
    ) -> None:
        """Compiles forward alone, which leaves FSDP's hooks outside the graph.

        A graph that `recomputes` keeps no pointwise result for backward that it can work out again.
        """
        self.scope = "block" if self.settings.scope == "block" and blocks else "model"
        paths = blocks if self.scope == "block" else [""]
        if generates:
            from distbench.compile.layer_view import as_first_layer  # transformers takes seconds to import

            paths = paths if self.scope == "block" else ["", *encoder_paths(module)]
        collects = self.scope == "block" and collects_router_logits(module)
        for path in paths:
            part, label = module.get_submodule(path), path or type(module).__name__
            if self.settings.name in EXPORTED:
                compiled = self._exported(part, label)
            else:
                compiled = self.compile(part.forward, recomputes)
            if collects:
                compiled = with_plain_collector(compiled)
            if generates and self.scope == "block":
                compiled = as_first_layer(part, compiled)
            part.forward = self._switched(part.forward, compiled, label)

    def compile(self, function: Callable[..., Any], recomputes: bool = False) -> Callable[..., Any]:
        if recomputes not in self._backends:
            self._backends[recomputes] = self._make_backend(recomputes)
        dynamic = self.settings.dynamic or (None if self.any_length else False)
        return torch.compile(function, backend=self._backends[recomputes], dynamic=dynamic)

    def by_arm(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that lies outside the blocks, and is compiled in the compiled arm."""
        return self._switched(function, self.compile(function), function.__name__)

    def _switched(
        self, eager: Callable[..., Any], compiled: Callable[..., Any], label: str
    ) -> Callable[..., Any]:
        @wraps(eager)  # transformers reads signatures
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not self.in_compiled_arm:
                return eager(*args, **kwargs)
            before = self.calls
            output = compiled(*args, **kwargs)
            if self.calls == before:
                self.fell_back.add(label)
            return output

        return forward

    def _exported(self, part: nn.Module, label: str) -> Callable[..., Any]:
        # One seed gives one set of weights, so the check's model runs the very programs that were timed.
        programs = self._programs.setdefault((label, len(list(part.parameters()))), [])
        eager = part.forward

        def run(*args: Any, **kwargs: Any) -> Any:
            tensors, outline = flatten((args, kwargs))
            program = next((program for program in programs if program.takes(tensors, outline)), None)
            if program is None:
                self.in_compiled_arm = False  # a compiled encoder must not run while its model is traced
                try:
                    programs.append(program := export(part, eager, tensors, outline, self.settings))
                finally:
                    self.in_compiled_arm = True
                self.graphs += 1
            self.calls += 1
            return program.call(tensors)

        return run

    def _make_backend(self, recomputes: bool) -> Callable[..., Any]:
        inner: Callable[..., Any] = torch._dynamo.lookup_backend(
            _DYNAMO_NAMES.get(self.settings.name, self.settings.name)
        )
        inductor = self.settings.name == "inductor"

        def backend(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
            with ExitStack() as stack:
                more = stack.enter_context(recomputing_pointwise()) if recomputes else {}
                options = {"config_patches": _inductor_options(self.settings) | more} if inductor else {}
                compiled = inner(graph, example_inputs, **options)
            self.graphs += 1

            def run(*args: Any) -> Any:
                self.calls += 1
                return compiled(*args)

            return run

        return backend

    @contextmanager
    def arm(self, name: str) -> Iterator[None]:
        """Runs the body eager or compiled, and raises InvalidRun if it ran the other way."""
        before, breaks = self.calls, len(graph_break_reasons)
        self.in_compiled_arm = name == "compiled"
        if self.in_compiled_arm:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            with torch.compiler.set_stance("default" if self.in_compiled_arm else "force_eager"):
                yield
        except FailOnRecompileLimitHit as error:
            raise InvalidRun(
                f"dynamo reached its recompile limit and would fall back to eager; {self.why_recompiled()}"
            ) from error
        finally:
            self.in_compiled_arm = False
        if name == "compiled" and self.calls == before:
            raise InvalidRun(f"no compiled code ran in the compiled arm; {self._why_eager(breaks)}")
        if name == "compiled" and self.fell_back:
            raise InvalidRun(
                f"{min(self.fell_back)} fell back to eager in the compiled arm; {self._why_eager(breaks)}"
            )
        if name == "eager" and self.calls != before:
            raise InvalidRun("compiled code ran in the eager arm")

    def _why_eager(self, earlier_breaks: int) -> str:
        breaks = [found for found in graph_break_reasons[earlier_breaks:] if found.user_stack]
        if not breaks:
            return (
                "dynamo is switched off there, or found nothing to compile. compile=none measures eager alone"
            )
        # Dynamo resumes after most breaks, but gives up on a whole checkpoint that holds one.
        fatal = [found for found in breaks if found.user_stack[0].filename == self.checkpoint_file]
        found = (fatal or breaks)[-1]
        place = found.user_stack[-1]
        detail = re.search("Explanation: (.*)", found.reason)
        reason = first_line(Exception(found.reason)) + (f": {detail[1][:200].rstrip('.')}" if detail else "")
        told = f"the graph breaks in {place.name} ({place.filename}:{place.lineno}): {reason}"
        if fatal:
            return f"{told}. A checkpointed block compiles whole or not at all, so use checkpointing=none"
        return f"{told}. compile=none measures eager alone"

    def why_recompiled(self) -> str:
        """The guard that failed. Dynamo lists one for each graph that it had, and only when it recompiles."""
        failed = [first_line(Exception(text)) for texts in guard_failures.values() for text in texts]
        of_shape = [text for text in failed if _OTHER_SHAPE.search(text)]
        # Blocks may differ in shape without harm, so shapes alone are blamed only if they explain most.
        shapes = self.ragged or 2 * len(of_shape) > len(failed)
        others = [text for text in failed if text not in of_shape]
        guard = ((of_shape if shapes else others) or failed or [""])[-1].split(": ", 1)[-1]
        shown = f" ({guard})" if guard else ""
        if shapes and not self.settings.dynamic:
            return f"shapes change from step to step{shown}, so use compile.dynamic=true"
        return f"no graph fitted a call{shown}; TORCH_LOGS=recompiles shows more"

    def observe(self, seconds: float | None) -> Compilation:
        reasons: dict[str, int] = {}
        for text, count in counters["graph_break"].items():
            reason = first_line(Exception(text))
            reasons[reason] = reasons.get(reason, 0) + count
        cached = self.settings.name == "inductor"
        return Compilation(
            backend=self.settings.name,
            scope=str(self.scope),
            seconds=seconds,
            graphs=self.graphs,
            graph_breaks=sum(reasons.values()),
            graph_break_reasons=reasons,
            graph_break_lines=_break_lines(),
            calls_captured=None if self.settings.name in EXPORTED else counters["stats"]["calls_captured"],
            cache_hits=counters["inductor"]["fxgraph_cache_hit"] if cached else None,
            cache_misses=counters["inductor"]["fxgraph_cache_miss"] if cached else None,
        )


def _break_lines() -> dict[str, str]:
    """The innermost line outside torch at which each graph broke, with the reason."""
    lines: dict[str, str] = {}
    for found in graph_break_reasons:
        if frames := [frame for frame in found.user_stack if not frame.filename.startswith(_NOT_THE_MODELS)]:
            line = f"{frames[-1].filename}:{frames[-1].lineno}"
            lines.setdefault(line, first_line(Exception(found.reason)))
    return lines


@contextmanager
def compiling(
    settings: CompileConfig, blocks: int, eager_random: bool = False, routes: bool = False
) -> Iterator[Compiler]:
    """A compiler that starts from nothing and never falls back in silence."""
    torch.compiler.reset()
    counters.clear()
    with ExitStack() as stack:
        stack.enter_context(dynamo_settings(settings, blocks, eager_random, routes))
        stack.enter_context(
            torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, suppress_errors=False)
        )
        if settings.name == "inductor":
            stack.enter_context(_cache_folders(cold=settings.cache == "cold"))
        stack.callback(torch.compiler.reset)
        compiler = Compiler(settings)
        if asks_for_cuda_graphs(settings):
            stack.enter_context(counting(compiler.cuda_graphs))
        yield compiler


@contextmanager
def dynamo_settings(settings: CompileConfig, blocks: int, eager_random: bool, routes: bool) -> Iterator[None]:
    """In a model that `routes` tokens between ranks, sizes that are read from a tensor stay in the graph."""
    limit = _RECOMPILES_A_BLOCK * (blocks + 1)
    changes: dict[str, Any] = {
        "recompile_limit": limit,
        "accumulated_recompile_limit": max(limit, torch._dynamo.config.accumulated_recompile_limit),
        "use_numpy_random_stream": eager_random,
    }
    if routes:
        changes["capture_scalar_outputs"] = True
    # Layers of transformers set a context variable, for which dynamo would give up on a checkpointed
    # block. Recomputation has no need to set it again. The torch that torch-xla pins lacks the switch.
    if settings.name != "xla":
        changes["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True
    # Dynamo reads inductor's too, so they cannot be options of the back end alone.
    with (
        torch._dynamo.config.patch(changes),
        torch._inductor.config.patch(freezing=settings.freezing, fallback_random=eager_random),
    ):
        yield


def keep_triton_local() -> None:
    """Triton's cache goes inside inductor's, which is node-local: on a shared one, ranks crash."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(cache_dir(), "triton"))


@contextmanager
def _cache_folders(cold: bool) -> Iterator[None]:
    from torch._inductor.utils import clear_caches

    if not cold:
        keep_triton_local()
        yield
        return
    with tempfile.TemporaryDirectory(prefix="distbench-cold-", ignore_cleanup_errors=True) as empty:
        folders = {"TORCHINDUCTOR_CACHE_DIR": empty, "TRITON_CACHE_DIR": os.path.join(empty, "triton")}
        remote = {"fx_graph_remote_cache": False, "autotune_remote_cache": False}
        clear_caches()
        try:
            with mock.patch.dict(os.environ, folders), torch._inductor.config.patch(remote):
                yield
        finally:
            clear_caches()  # they name files in the folder that is about to go
