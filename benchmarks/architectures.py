"""Runs every causal language model of transformers that has a plan along each axis, at a tiny size.

    python benchmarks/architectures.py [MODEL_TYPE ...] [KEY=VALUE ...]

A run that passes its check is also held against a plain run with as many data-parallel ranks. It counts as
wrong if their tokens, FLOPs or losses differ, before or after a few steps of SGD.
"""

import math
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from ranks_pool import RanksPool, without_memory_probe

KEYS = (
    *("model=hf", "model.kind=causal_lm", "batch_size=2", "seq_len=32", "device=cpu", "compile=none"),
    *(
        "optimizer=sgd",
        "learning_rate=0.01",
        "max_grad_norm=1",
        "steps=2",
        "warmup=0",
        "diagnose=false",
        "wandb.mode=disabled",
    ),
)
MOST_PARAMETERS = 20_000_000
LOSS_TOLERANCE = 1e-5
_GAVE_UP = ("sequence parallelism is off", "each tensor rank takes")
OUTCOMES = ("passed", "refused", "failed", "wrong")


def run(ranks: Any, keys: Sequence[str]) -> Any:
    """Returns the result, or the reason for a refusal before any work."""
    from in_ranks import run_here

    from distbench.config.compose import load_config
    from distbench.errors import BadInput, first_line
    from distbench.workload.prepare import prepare

    try:
        parameters = prepare(load_config(keys), ranks).facts.parameters or 0
    except BadInput as refusal:
        return str(refusal)
    except Exception as error:
        return error.__class__.__name__, first_line(error)
    if parameters > MOST_PARAMETERS:
        return "too large", f"{parameters:,} parameters"
    with without_memory_probe():
        return run_here(keys, ranks)


def outcome_of(pool: RanksPool, keys: Sequence[str]) -> tuple[str, str, Any]:
    try:
        result = pool.call(run, keys)[0]
    except (AssertionError, EOFError) as error:  # a rank died or hung
        return "failed", repr(error)[-200:], None
    if isinstance(result, str):
        return "refused", result, None
    if isinstance(result, tuple):
        return "failed", ": ".join(result), None
    if result.status != ("unchecked" if "accuracy=false" in keys else "pass"):
        worst = result.accuracy and result.accuracy.worst
        cause = result.error.message if result.error else worst.tensor if worst else result.accuracy.notes
        return "failed", f"{result.status}: {cause}", None
    return "passed", "", result


def differences(split: Any, plain: Any) -> list[str]:
    counts = {
        key: [getattr(each.eager, key) for each in (split, plain)]
        for key in ("tokens_per_step", "flops_per_step")
    }
    losses = {
        key: [getattr(each.quality, key) for each in (split, plain)] for key in ("first_loss", "last_loss")
    }
    return [
        *(f"{key} {pair}" for key, pair in counts.items() if pair[0] != pair[1]),
        *(f"{key} {pair}" for key, pair in losses.items() if not math.isclose(*pair, rel_tol=LOSS_TOLERANCE)),
    ]


def axes_with_plan(model_type: str) -> list[str]:
    import transformers

    with suppress(Exception):  # some configs have no defaults
        config = transformers.CONFIG_MAPPING[model_type]().get_text_config()
        tensor, expert = bool(config.base_model_tp_plan), bool(getattr(config, "base_model_ep_plan", None))
        return ["tensor"] * tensor + ["context"] * (tensor or expert) + ["expert"] * expert
    return []


def main() -> None:
    import transformers
    from tiny_configs import tiny_config
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    transformers.logging.set_verbosity_error()
    more = [each for each in sys.argv[1:] if "=" in each]
    named = [each for each in sys.argv[1:] if "=" not in each] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    counts, unusable = Counter[tuple[str, str]](), []
    with RanksPool(1) as single, RanksPool(2) as pair, tempfile.TemporaryDirectory() as scratch:
        for name, axes in ((name, axes) for name in named if (axes := axes_with_plan(name))):
            keys = [*KEYS, f"model.hub={scratch}/{name}", *more]
            try:
                tiny_config(name).save_pretrained(f"{scratch}/{name}")
                _, cause, plain = outcome_of(single, [*keys, "accuracy=false"])
            except Exception as error:
                cause, plain = repr(error), None
            if plain is None:
                unusable.append(name)
                print(f"{name:28} does not run unsplit at a tiny size: {cause[:200]!r}", flush=True)
                continue
            for axis in axes:
                outcome, cause, split = outcome_of(pair, [*keys, f"parallel.{axis}=2"])
                if split:
                    alike = outcome_of(pair, [*keys, "accuracy=false"])[2] if axis == "expert" else plain
                    if found := differences(split, alike) if alike else ["the plain run on 2 ranks fails"]:
                        outcome, cause = "wrong", "; ".join(found)
                    elif axis == "tensor":
                        counts[axis, "sequence"] += split.sharding.sequence_parallel
                        counts[axis, "loss"] += split.sharding.loss_parallel
                        cause = "; ".join(note for note in split.notes if note.startswith(_GAVE_UP))
                counts[axis, outcome] += 1
                print(f"{name:28} {axis:8} {outcome:8} {cause}", flush=True)
    print(f"\ntransformers {transformers.__version__}\n{'':8}", *(f"{each:>8}" for each in OUTCOMES))
    for axis in ("tensor", "context", "expert"):
        print(f"{axis:8}", *(f"{counts[axis, each]:8}" for each in OUTCOMES))
    sequence, loss = counts["tensor", "sequence"], counts["tensor", "loss"]
    print(f"of those that passed along tensor, {sequence} had sequence and {loss} loss parallelism")
    print(f"{len(unusable)} do not run unsplit at a tiny size: {', '.join(unusable)}")
    sys.exit(any(outcome == "wrong" and count for (_, outcome), count in counts.items()))


if __name__ == "__main__":
    main()
