"""What must hold of `compare` for any results."""

import math
import random
from copy import deepcopy
from pathlib import Path
from statistics import median

from hypothesis import given, settings
from hypothesis import strategies as st
from made_results import MIB, make_result

from distbench.gates.findings import REGRESSED, Rules
from distbench.gates.verdicts import compare, exit_code
from distbench.results.launches import Launch
from distbench.results.record import Accuracy, Failure

FAILURES = ("killed", "OOM", "fail_accuracy", "invalid", "running")


def judged(base, new):
    sides = ([Launch(Path(str(result.started)), result) for result in side] for side in (base, new))
    return compare(*sides, Rules())


def retime(result, arm, samples):
    figures = getattr(result, arm)
    slower = median(samples) / figures.step_ms
    figures.samples_ms, figures.step_ms = samples, median(samples)
    figures.tokens_per_s, figures.sequences_per_s = (
        figures.tokens_per_s / slower,
        figures.sequences_per_s / slower,
    )
    result.speedup = result.eager.step_ms / result.compiled.step_ms


def worsen(result, way, factor):
    """Only a good launch can get worse, since no way of failing is milder than another."""
    if result.status not in ("pass", "unchecked"):
        return
    if way in FAILURES:
        result.status, result.error = way, Failure(0, "it broke")
    elif way in ("eager", "compiled"):
        retime(result, way, [factor * ms for ms in getattr(result, way).samples_ms])
    elif way == "stalls":
        samples = result.compiled.samples_ms
        retime(result, "compiled", [factor * ms for ms in samples[:4]] + samples[4:])
    elif way == "memory":
        result.compiled.peak_memory_bytes = round(factor * result.compiled.peak_memory_bytes)
    elif way == "compile time":
        result.compile.seconds *= factor
    elif way == "breaks":
        result.compile.graph_breaks += 1
    elif way == "loss":
        result.compiled.losses[-1] *= factor
    elif way == "unchecked":
        result.status, result.accuracy = way, Accuracy(way)
    elif way == "reduced":
        result.accuracy.scope = way
    elif way == "lever":
        result.levers = []
    else:
        result.digests = {"data": "other"}


OF_FIGURES = ("eager", "compiled", "stalls", "memory", "compile time", "breaks", "loss")
ways = st.sampled_from((*OF_FIGURES, *FAILURES, "unchecked", "reduced", "lever", "data"))
factors = st.sampled_from((1.01, 1.04, 1.08, 1.3, 2, 10))


def point(size, count, chance, noise, **more):
    results = [
        make_result(
            eager_ms=100 * chance.lognormvariate(0, noise),
            compiled_ms=80 * chance.lognormvariate(0, noise),
            keys={"batch_size": size},
            digests={"data": "same"},
            **more,
        )
        for _ in range(count)
    ]
    for result in results:
        result.levers = ["fused_optimizer"]
    return results


@st.composite
def comparisons(draw):
    """An unchanged point beside one that has got worse in some launches. BASE may have failed in some."""
    chance, noise = random.Random(draw(st.integers(0, 99))), draw(st.sampled_from((0.002, 0.02)))
    base, new = (point(2, draw(st.integers(1, 5)), chance, noise) for _ in range(2))
    way, factor = draw(ways), draw(factors)
    failed = base[: draw(st.integers(0, 2))]
    for result in failed:
        worsen(result, draw(st.sampled_from(FAILURES)), 1)
    # A launch that fails as BASE's did takes its figures out of the gate, so there all share the fault.
    for result in new if failed and way in OF_FIGURES else new[: draw(st.integers(1, 5))]:
        worsen(result, way, factor)
    return [*base, *point(1, 3, chance, 0.002)], [*new, *point(1, 3, chance, 0.002)]


@settings(max_examples=150)
@given(comparisons(), st.lists(st.tuples(st.integers(0, 7), ways, factors), min_size=1, max_size=4))
def test_making_a_result_worse_never_turns_a_regression_into_a_pass(sides, changes):
    base, new = sides
    regressed = exit_code(judged(base, new)) == 1
    for index, way, factor in changes:
        new = deepcopy(new)
        worsen(new[index % len(new)], way, factor)
        code = exit_code(judged(base, new))
        assert not (regressed and code == 0)
        regressed = code == 1


@given(comparisons(), st.randoms(use_true_random=True))
def test_the_order_of_results_never_matters(sides, chance):
    def outcome(base, new):
        return [
            (
                j.verdict,
                j.findings,
                [s and {each.path for each in s.launches} for s in (j.pair.base, j.pair.new)],
            )
            for j in judged(base, new)
        ]

    # Other seeds and versions give a setup several partners that are equally close.
    base, new = sides
    base += [make_result(keys={"batch_size": 4, "seed": seed}, memory=seed * MIB) for seed in (1, 2)]
    new += [make_result(keys={"batch_size": 4, "seed": seed}, memory=MIB, torch="3") for seed in (3, 4)]
    new += [make_result(keys={"batch_size": 2}, status=status) for status in ("killed", "OOM", "OOM")]
    assert outcome(chance.sample(base, len(base)), chance.sample(new, len(new))) == outcome(base, new)


def test_disturbed_steps_on_both_sides_are_seldom_called_a_regression():
    chance = random.Random(0)

    def launch():
        result = make_result()
        for arm in ("eager", "compiled"):
            hiccups = (chance.uniform(2, 10) if chance.random() < 0.05 else 1 for _ in range(10))
            retime(result, arm, [100 * hiccup * math.exp(chance.gauss(0, 0.2)) for hiccup in hiccups])
        return result

    pool, alarms = [launch() for _ in range(200)], 0
    for count in (1, 3, 5) * 100:
        drawn = chance.sample(pool, 2 * count)
        (judgement,) = judged(drawn[:count], drawn[count:])
        alarms += any("mean" in f.figure and f.verdict == REGRESSED for f in judgement.findings)
    assert alarms <= 3  # of 300, which is what a 99% interval allows
