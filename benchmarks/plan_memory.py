"""The peak memory that `plan` predicts, against the eager peak of real CPU runs.

python benchmarks/plan_memory.py ["RANKS KEY=VALUE ..." ...]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from in_ranks import run_once

from distbench.config.compose import load_config
from distbench.config.hardware import Hardware
from distbench.plan.estimate import make_plan
from distbench.results import Result

_COMMON = "device=cpu compile=none accuracy=false steps=1 warmup=1"
_DEEP = "size=tiny model.config.num_hidden_layers=12 model.config.hidden_size=128"
_THREE_AXES = "parallel.tensor=2 parallel.context=2 parallel.expert=2"
CASES = [
    "1 model=llama batch_size=2 seq_len=128",
    "1 model=t5 parallel=none batch_size=2 seq_len=64 precision=bf16",
    "1 model=distilbert batch_size=2 seq_len=256 checkpointing=selective",
    "1 model=nanogpt task=infer parallel=none batch_size=2 seq_len=256",
    "1 model=mixtral size=tiny batch_size=8 seq_len=128",
    "2 model=llama",
    "2 model=llama batch_size=4 seq_len=256 recipe=tuned",
    "2 model=llama batch_size=2 seq_len=256 precision=bf16 checkpointing=full",
    "2 model=llama parallel=ddp batch_size=2 seq_len=128",
    "2 model=llama parallel=fsdp1 batch_size=2 seq_len=128",
    "2 model=t5 batch_size=2 seq_len=128",
    "2 model=t5 batch_size=2 seq_len=128 recipe=tuned precision=amp",
    "2 model=nanogpt seq_len=256 parallel.reshard_after_forward=false",
    "2 model=gpt2 size=tiny batch_size=16 seq_len=128 optimizer=sgd",
    "2 model=bert size=tiny batch_size=16 seq_len=128 precision=fp16",
    "2 model=whisper size=tiny batch_size=8",
    "2 model=llama task=generate batch_size=4 seq_len=128 generate.max_new_tokens=6",
    f"2 model=llama {_DEEP} batch_size=8 seq_len=128 grad_accum=4 parallel.sync_micro_steps=false",
    "3 model=llama seq_len=128 model.wrap=size",
    "3 model=bart size=tiny batch_size=8 seq_len=128 checkpointing=full",
    "3 model=albert batch_size=1 seq_len=128",
    "4 model=llama seq_len=128",
    "4 model=llama seq_len=128 parallel=hsdp precision=bf16",
    f"4 model=llama {_DEEP} batch_size=8 seq_len=256 checkpointing=selective recipe=tuned",
    "4 model=t5 size=tiny batch_size=8 seq_len=128 model.wrap=root",
    "2 model=llama batch_size=2 seq_len=256 parallel.tensor=2",
    "4 model=t5 batch_size=2 seq_len=128 parallel.tensor=2 checkpointing=full recipe=tuned",
    "2 model=llama batch_size=2 seq_len=512 parallel.context=2",
    f"4 model=llama {_DEEP} batch_size=8 seq_len=512 parallel.context=4 checkpointing=full",
    f"2 model=mixtral {_DEEP} batch_size=8 seq_len=128 parallel.expert=2",
    f"4 model=mixtral {_DEEP} batch_size=8 seq_len=128 parallel.expert=4 routing=balanced",
    f"8 model=mixtral {_DEEP} seq_len=1024 {_THREE_AXES}",
    f"8 model=mixtral {_DEEP} seq_len=1024 {_THREE_AXES} routing=balanced",
]


def measure(case: str) -> Result:
    size, *keys = case.split()
    return run_once(int(size), [*_COMMON.split(), *keys])


def main(cases: list[str]) -> None:
    errors = []
    for case, result in zip(cases, ThreadPoolExecutor(2).map(measure, cases), strict=True):
        size = result.environment["world_size"]
        plan = make_plan(load_config(result.arguments), Hardware("cpu", "1TiB", device="cpu"), size)
        measured = result.eager.peak_memory_bytes
        error = plan.peak_memory_bytes / measured - 1
        errors.append(abs(error))
        other = " (other bytes are communicated)" * (plan.axis_bytes != result.sharding.axis_bytes)
        print(f"{error:+7.2%} of {measured / 2**20:8.1f} MiB  {case}{other}", flush=True)
    within = sum(error <= 0.02 for error in errors)
    print(f"{within} of {len(errors)} within 2%; median error {median(errors):.2%}, worst {max(errors):.2%}")


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
