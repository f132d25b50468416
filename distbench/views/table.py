"""One result as a table for the terminal."""

from collections.abc import Callable
from statistics import median
from typing import Any

from rich.table import Table

from distbench.common.console import make_console, make_table, plain
from distbench.common.units import format_size
from distbench.results.health import diverging_loss, stalled_steps
from distbench.results.meshes import (
    FORCED_BALANCE,
    data_parallel_ranks,
    describe_bytes,
    describe_mesh,
    global_batch,
    is_split,
    ranks_a_batch,
)
from distbench.results.record import (
    GOOD_STATUSES,
    STEP_PARTS,
    Accuracy,
    Arm,
    Compilation,
    DataFacts,
    ExpertLoad,
    Recording,
    Result,
)
from distbench.results.setups import flatten


def print_result(result: Result) -> None:
    arms = result.arms()
    table = make_table(compact=False)
    table.add_column()
    for name in arms:
        table.add_column(name, justify="right")
    if len(arms) > 1:
        table.add_column("compiled against eager")
    for label, value, show, remark in _figures(result):
        values = [value(arm) for arm in arms.values()]
        if any(item is not None for item in values):
            cells = ["-" if item is None else show(item) for item in values]
            table.add_row(label, *cells, *([remark] if len(arms) > 1 else []))

    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column(overflow="fold")
    for label, text in _facts(result):
        facts.add_row(label, plain(text))
    colour = (
        "red" if result.status not in GOOD_STATUSES else "green" if result.verdict == "pass" else "yellow"
    )
    facts.add_row("status", plain(result.verdict, f"bold {colour}"))
    console = make_console()
    with console.capture() as captured:
        console.print(
            "", plain(_title(result), "bold"), *([table] if table.rows else []), "", facts, sep="\n"
        )
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def _title(result: Result) -> str:
    devices = result.environment.get("devices")
    where = f", on {len(devices)} x {devices[0]}" if devices else ""
    return describe_run(result.config, result.model.parameters, result.model.trainable_parameters) + where


def describe_run(config: dict[str, Any], parameters: int | None, trainable: int | None) -> str:
    size = " (tiny)" if config["size"] == "tiny" else ""
    count = f", {parameters:,} parameters" if parameters else ""
    if config["task"] == "train" and parameters and trainable and trainable < parameters:
        rank = config.get("lora", {}).get("rank")
        count += f" of which {trainable:,} train" + (f" (LoRA of rank {rank})" if rank else "")
    accumulation = f" x {config['grad_accum']} micro-steps" if config["grad_accum"] > 1 else ""
    rank_kind = "data-parallel rank" if ranks_a_batch(flatten(config)) > 1 else "rank"
    batch = f"batch {config['batch_size']} x {config['seq_len'] or 1}{accumulation} a {rank_kind}"
    batch = batch if config["batch_size"] else "unknown batch"  # as of a recorded job
    routing = f", {FORCED_BALANCE}" if config.get("routing") == "balanced" else ""
    return (
        f"{config['model'].get('hub') or config['model']['name']}{size}{count}: {config['task']}, "
        f"{config['precision']}, {batch}{routing}"
    )


def describe_batch(config: dict[str, Any], world_size: int) -> str:
    """For a mesh, whose ranks do not each have a batch of their own."""
    settings = flatten(config) | {"world_size": world_size}
    return f"{global_batch(settings)} row(s) a step, on {data_parallel_ranks(settings)} data-parallel rank(s)"


def describe_data(data: DataFacts) -> str:
    shares = f"{data.padding_share:.1%} padding, {data.labelled_share:.1%} of the real tokens labelled"
    lost = f"{data.cut_examples:,} cut and {data.left_out_examples:,} left out"
    return f"{data.format}, packing={data.packing}: {shares}; of {data.examples:,} examples read, {lost}"


def describe_recording(recording: Recording) -> str:
    said = f"{recording.steps:,} step(s) of your own job after warm-up"
    if recording.data_wait_ms is not None:
        said += (
            f"; {recording.data_wait_ms:,.1f} ms a step waiting for data ({recording.data_wait_share:.1%})"
        )
    rate = recording.overall_tokens_per_s
    return said + (f", and with that {rate:,.1f} tokens/s" if rate else "")


_Figure = tuple[str, Callable[[Arm], Any], Callable[[Any], str], str]


def _figures(result: Result) -> list[_Figure]:
    speedup = f"{result.speedup:.2f}x speed-up" if result.speedup else ""
    if result.speedup_ci:
        speedup += " (95%: {:.2f} to {:.2f})".format(*result.speedup_ci)
    compression = f"{result.compression_ratio:.2f}x compression" if result.compression_ratio else ""
    measured = result.peak and result.peak.source == "measured"
    milliseconds = "{:,.1f} ms".format

    def traced(key: str) -> Callable[[Arm], Any]:
        return lambda arm: getattr(arm.profile, key, None)

    def part(key: str) -> Callable[[Arm], Any]:
        if key == "communication":  # known even where the other parts are not
            return traced("exposed_communication_ms")
        return lambda arm: arm.profile.parts_ms.get(key) if arm.profile else None

    return [
        ("step time (median)", lambda arm: arm.step_ms, milliseconds, speedup),
        ("tokens/s, all ranks", lambda arm: arm.tokens_per_s, "{:,.1f}".format, ""),
        ("time to first token", lambda arm: arm.ttft_ms, milliseconds, ""),
        ("decode tokens/s, all ranks", lambda arm: arm.decode_tokens_per_s, "{:,.1f}".format, ""),
        ("token latency p50/p90/p99", lambda arm: arm.token_latency_ms, _latencies, ""),
        ("sequences/s, all ranks", lambda arm: arm.sequences_per_s, "{:,.2f}".format, ""),
        ("MFU (of measured matmul rate)" if measured else "MFU", lambda arm: arm.mfu, "{:.1%}".format, ""),
        ("peak memory, worst rank", lambda arm: arm.peak_memory_bytes, format_size, compression),
        ("reserved memory", lambda arm: arm.reserved_memory_bytes, format_size, ""),
        ("allocator retries", lambda arm: arm.alloc_retries or None, str, ""),
        ("gradient norm (median)", _grad_norm, "{:,.3g}".format, ""),
        ("updates skipped by the scaler", lambda arm: arm.skipped_steps or None, str, ""),
        ("traced step", traced("step_ms"), milliseconds, ""),
        ("  forward", traced("forward_ms"), milliseconds, ""),
        ("  backward", traced("backward_ms"), milliseconds, ""),
        ("  optimizer", traced("optimizer_ms"), milliseconds, ""),
        ("the same step by kind of work", traced("step_ms"), milliseconds, ""),
        *((f"  {name}", part(key), milliseconds, "") for key, name in STEP_PARTS.items()),
        ("communicated in it", traced("communicated_bytes"), format_size, ""),
        ("slowest rank in it", traced("slowest_rank"), str, ""),
    ]


def _grad_norm(arm: Arm) -> float | None:
    finite = [norm for norm in arm.grad_norms if norm is not None]
    return median(finite) if finite else None


def _latencies(percentiles: dict[str, float]) -> str:
    return "/".join(f"{ms:,.1f}" for ms in percentiles.values()) + " ms"


def _facts(result: Result) -> list[tuple[str, str]]:
    facts = [("recipe", f"tuned: {', '.join(result.levers)}")] if result.levers else []
    if result.recording:
        facts.append(("recorded", describe_recording(result.recording)))
    if result.data and result.data.examples:
        facts.append(("data", describe_data(result.data)))
    if result.attention:
        kernels = f" ({', '.join(result.attention_kernels)})" if result.attention_kernels else ""
        facts.append(("attention", result.attention + kernels))
    if sharding := result.sharding:
        ratio = f", sharding ratio {result.sharding_ratio:.2f}" if result.sharding_ratio else ""
        units = f", {sharding.units} unit(s)" if sharding.units else ""
        held = f", {sharding.local_parameters:,} parameters a rank"
        facts.append(
            ("sharding", f"{sharding.strategy} on {sharding.world_size} rank(s){units}{held}{ratio}")
        )
        if is_split(sharding.axes):
            facts.append(("mesh", describe_mesh(sharding)))
            facts.append(("global batch", describe_batch(result.config, sharding.world_size)))
            if sharding.axis_bytes:
                facts.append(("bytes by axis", f"{describe_bytes(sharding.axis_bytes)}, a rank and step"))
    if result.expert_load:
        facts.append(("experts", _load_lines(result.expert_load)))
    if result.compile:
        facts.append(("compile", _compile_line(result.compile)))
        reasons = sorted(result.compile.graph_break_reasons.items(), key=lambda item: -item[1])
        facts += [("", f"{count} x {reason}") for reason, count in reasons[:3]]
    quality = result.quality
    if quality.first_loss is not None:
        trained = result.config["task"] == "train" and quality.last_loss is not None
        after = f", {quality.last_loss:.4f} after training" if trained else ""
        hits = "" if quality.token_accuracy is None else f", token accuracy {quality.token_accuracy:.1%}"
        facts.append(("quality", f"loss on the first batch {quality.first_loss:.4f}{after}{hits}"))
    if quality.sample:
        facts += [("prompt", f"...{quality.sample['prompt']}"), ("sample", quality.sample["text"])]
    if result.accuracy:
        facts += [("accuracy", "\n".join(_accuracy_lines(result.accuracy)))]
        left_out = [f"NOT checked: {item}" for item in result.accuracy.not_checked]
        facts += [("checked", "\n".join(lines))] if (lines := result.accuracy.checked + left_out) else []
    stalls = [
        f"in the {name} arm, {said}" for name, arm in result.arms().items() if (said := stalled_steps(arm))
    ]
    facts += [("note", note) for note in (*result.other_notes, *stalls, diverging_loss(result)) if note]
    facts += [("finding", finding.sentence) for finding in result.findings]
    if error := result.error:
        where = "" if error.rank is None else f"rank {error.rank}, "
        phase = f"while {error.phase}: " if error.phase else ""
        facts.append(("error", where + phase + error.message))
    return facts


def _load_lines(load: ExpertLoad) -> str:
    rank = "" if load.busiest_rank is None else f", and the busiest rank {load.busiest_rank:.2f}x"
    line = f"the busiest expert gets {load.busiest_expert:.2f}x an even share of the tokens{rank}"
    forced = f"\n{FORCED_BALANCE}: the router's choices are ignored, so this is not the model's own workload"
    return line + (forced if load.routing == "balanced" else "")


def _compile_line(seen: Compilation) -> str:
    seconds = "" if seen.seconds is None else f" in {seen.seconds:.1f} s"
    cache = (
        f", {seen.cache_hits} cache hit(s), {seen.cache_misses} miss(es)"
        if seen.cache_hits is not None
        else ""
    )
    scope = "by block" if seen.scope == "block" else "whole"
    return f"{seen.backend} {scope}{seconds}: {seen.graphs} graph(s), {seen.graph_breaks} break(s){cache}"


def _accuracy_lines(accuracy: Accuracy) -> list[str]:
    lines: list[str] = [accuracy.status]
    if accuracy.stage:
        scope = f" ({accuracy.scope})" if accuracy.scope else ""
        lines[0] += f", {accuracy.failed_tensors} tensor(s){scope}; at fault: {accuracy.stage}"
    elif accuracy.tensors is not None:
        whose = " of a smaller twin" if accuracy.scope == "reduced" else ""
        lines[0] += f", {accuracy.tensors} tensors{whose} against unsharded fp64 ({accuracy.scope})"
    if worst := accuracy.worst:
        error, allowance = ("not finite" if v is None else f"{v:.2e}" for v in (worst.error, worst.allowance))
        measure = "error" if worst.measure == "error" else f"error in {worst.measure}"
        arm = f"{worst.arm} against {worst.against}" if worst.against else worst.arm
        lines.append(f"worst: {worst.tensor} ({arm}), {measure} {error}, allowed {allowance}")
    if accuracy.tokens_compared:
        lines.append(f"{accuracy.tokens_matching} of {accuracy.tokens_compared} tokens match unsharded eager")
    return lines + accuracy.notes
