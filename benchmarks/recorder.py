"""What distbench.record costs a training loop: in each step, in its thread, once, and over a million steps.

python benchmarks/recorder.py [--rounds 300] [--steps 1000000]
"""

import argparse
import io
import tempfile
import time
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial

import psutil
import torch
import transformers
from in_ranks import cpu_ranks
from paired import Cost, alternate, cost_of, median_ms, ratios

import distbench
from distbench.config.compose import load_config
from distbench.live.twin import weightless_copy
from distbench.recording.flops import Calls, find_prices
from distbench.recording.work import count
from distbench.results.store import save_result
from distbench.runtime.ranks import Ranks

QUIET = "wandb.mode=disabled"
SMALL = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "num_attention_heads": 4}


def padded_batch(rows: int, length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(512, (rows, length))
    mask = (torch.arange(length) < torch.randint(length // 2, length, (rows, 1))).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


def in_a_step(ranks: Ranks, rounds: int, folder: str) -> str:
    """Steps of one model take turns inside `step` and outside. The thread beside both is timed apart."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **SMALL))
    model = distbench.parallelize(model.train(), "device=cpu", "compile=none", "recipe=tuned")
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), padded_batch(2, 64)

    def step(around) -> Cost:
        ranks.barrier()
        wall, processor = time.perf_counter(), time.process_time()
        with around(batch):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return cost_of(
            ranks.gather((1000 * (time.perf_counter() - wall), 1000 * (time.process_time() - processor)))
        )

    with distbench.record(model, QUIET, output_dir=folder) as recorder:
        steps = {"recorded": partial(step, recorder.step), "plain": partial(step, nullcontext)}
        alternate(steps, 5)
        clock = time.pthread_getcpuclockid(recorder._session.keeper._thread.ident)
        start, used = time.perf_counter(), time.clock_gettime(clock)
        recorded, plain = alternate(steps, rounds).values()
        share = (time.clock_gettime(clock) - used) / (time.perf_counter() - start)
    over = ratios(recorded, plain)
    return f"a step of {median_ms(plain):.1f} ms, recorded over plain: {over}; thread {share:.2%}"


def over_many_steps(steps: int, folder: str) -> str:
    batch, process, resident = padded_batch(2, 64), psutil.Process(), []
    with distbench.record(torch.nn.Linear(2, 2), QUIET, output_dir=folder) as recorder:
        for stretch in (steps // 100, steps):
            start = time.perf_counter()
            for _ in range(stretch):
                with recorder.step(batch):
                    pass
            resident.append(process.memory_info().rss)
        each_us, session = 1e6 * (time.perf_counter() - start) / steps, recorder._session
        if recorder.output_dir:
            report = session._report()
            session._label = replace(
                session._label, sharding=replace(session._label.sharding, world_size=512)
            )
            start = time.perf_counter()
            save_result(recorder.output_dir, session._compose(dict.fromkeys(range(512), report)))
            merge_ms = 1000 * (time.perf_counter() - start)
            grown = (resident[1] - resident[0]) / 2**20
            return (
                f"{steps:,} empty steps: {each_us:.0f} us each, and {grown:+.1f} MiB resident\n"
                f"merging and storing the reports of 512 ranks: {merge_ms:.0f} ms"
            )
    return ""


def counting_at_70b() -> str:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**load_config(["model=llama3_70b"]).model.config)
        )
    batch, start = padded_batch(1, 8192), time.perf_counter()
    prices = find_prices(weightless_copy(model), Calls("cpu"), [batch], [count(batch)])
    seconds = time.perf_counter() - start
    return f"counting a step of Llama 3 70B, once: {seconds:.1f} s, {prices.token:.4g} FLOPs a token"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--steps", type=int, default=1_000_000)
    options, ranks = parser.parse_args(), cpu_ranks(2)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        lines = [
            in_a_step(ranks, options.rounds, f"{folder}/a"),
            over_many_steps(options.steps, f"{folder}/b"),
        ]
    if ranks.rank == 0:
        print(*lines, counting_at_70b(), sep="\n")


if __name__ == "__main__":
    main()
