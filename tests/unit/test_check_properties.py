"""What holds of `check` for any expected file and any results."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from made_results import make_result

from distbench.gates.expectations import EXIT_CODES, check
from distbench.gates.expected import read_expected
from distbench.gates.update import update
from distbench.results.labels import label_setups
from distbench.results.launches import Launch
from distbench.results.setups import group_launches

seeded = settings(derandomize=True, max_examples=120, deadline=None, database=None)

FAILURES = ("fail_accuracy", "eager_two_runs_differ", "fail_to_run", "OOM", "timeout", "killed", "running")
rows = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["toy", "toy", "toy parallel=ddp"]),
        "accuracy": st.sampled_from(["pass", "pass", "", "fail_accuracy", "OOM"]),
        "graph_breaks": st.sampled_from(["", "0", "1"]),
        "speedup": st.sampled_from(["", "0", "1.25"]),
        "compression_ratio": st.sampled_from(["", "1.25"]),
    }
)
launches = st.lists(
    st.fixed_dictionaries(
        {
            "status": st.sampled_from([*["pass"] * 8, "unchecked", "fail_accuracy", "OOM", "killed"]),
            "breaks": st.integers(0, 2),
            "compiled_ms": st.sampled_from([80.0, 81.0, 160.0]),
            "compression": st.sampled_from([1.25, 1.0]),
            "keys": st.sampled_from([{"parallel.name": "ddp"}, {"parallel.name": "ddp"}, {}]),
        }
    ),
    min_size=1,
    max_size=4,
)


def as_text(row):
    return f"{','.join(row)}\n{','.join(row.values())}\n"


def read(text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "expected.csv")).write_text(text)
        return read_expected(path)


def labelled(launches):
    return label_setups(group_launches(Launch(Path(), make_result(**launch)) for launch in launches))


def exit_code(expected, launches):
    verdicts = {outcome.verdict for outcome in check(expected, labelled(launches), 0.05)}
    return next(code for verdict, code in EXIT_CODES.items() if verdict in verdicts)


def worse_launches(launch, row):
    yield launch | {"breaks": launch["breaks"] + 1}
    yield launch | {"compiled_ms": launch["compiled_ms"] * 3}
    yield launch | {"compression": launch["compression"] / 2}
    yield launch | {"memory": None}
    yield launch | {"compiled_ms": None}
    if launch["status"] == "pass":
        yield launch | {"status": "unchecked"}
    # Failures have no order, and going from a new one back to the one that the row expects is no worse.
    any_is_expected = (row["accuracy"], row["speedup"]) == ("", "0")
    for failure in FAILURES:
        is_expected = failure == row["accuracy"] or any_is_expected
        if launch["status"] not in FAILURES or not is_expected:
            yield launch | {"status": failure}


@seeded
@given(rows, launches)
def test_a_worse_result_never_turns_exit_1_into_exit_0(row, launches):
    expected = read(as_text(row))
    if exit_code(expected, launches) != 1:
        return
    for worse in worse_launches(launches[0], row):
        assert exit_code(expected, [worse, *launches[1:]]) != 0, worse
    for failure in ("fail_accuracy", "OOM"):
        assert exit_code(expected, [launches[0] | {"status": failure}, *launches]) != 0


@seeded
@given(rows, launches, st.data())
def test_the_order_of_results_never_matters(row, launches, data):
    def said_and_written(launches):
        expected, labels = read(as_text(row)), labelled(launches)
        outcomes = check(expected, labels, 0.05)
        update(expected, labels)
        return outcomes, sorted(expected.text().splitlines())

    assert said_and_written(data.draw(st.permutations(launches))) == said_and_written(launches)


@seeded
@given(rows, launches)
def test_an_update_empties_no_cell_and_what_it_records_passes(row, launches):
    expected = read(as_text(row))
    _, refused = update(expected, labelled(launches))
    written = read(expected.text())
    assert written.rows[0].values.keys() >= {column for column, cell in row.items() if cell}
    if not refused:
        verdicts = {outcome.verdict for outcome in check(written, labelled(launches), 0.05)}
        assert not verdicts & {"FAIL", "inconclusive"}
