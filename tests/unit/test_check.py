import csv
import itertools
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_results import make_result, save
from paths import CHECKOUT

from distbench.cli import main
from distbench.errors import BadInput
from distbench.gates.expected import MAX_ROWS, Row, blank_expected, read_expected
from distbench.results.record import Failure

HEADER = "name,accuracy,graph_breaks\n"
PERFORMANCE = "dev,name,batch_size,speedup,abs_latency,compression_ratio\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "expected.csv"


@pytest.fixture
def check(tmp_path, file, capsys):
    """Returns the exit code and all that was printed. A text of None keeps the file as it is."""

    def run(text, *results, update=False, name=file.name):
        path = file.with_name(name)
        if text is not None:
            path.write_text(text)
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        runs = save(tmp_path / "runs", *results)
        code = main(["check", str(runs), "--expected", str(path), *["--update"] * update])
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("row", "result", "code", "verdict"),
    [
        ("pass,2", {"breaks": 2}, 0, "pass"),
        ("pass,2", {"breaks": 3}, 1, "FAIL"),
        ("pass,2", {"breaks": 1}, 0, "improved"),
        ("pass,", {"breaks": 9}, 0, "pass"),
        ("pass,0", {"compiled_ms": None}, 3, "inconclusive"),
        ("pass,0", {"status": "fail_accuracy"}, 1, "FAIL"),
        ("pass,0", {"status": "unchecked"}, 1, "FAIL"),
        ("unchecked,0", {"status": "unchecked"}, 3, "inconclusive"),
        ("pass_due_to_skip,0", {"status": "unchecked"}, 3, "inconclusive"),
        ("fail_accuracy,0", {"status": "unchecked"}, 3, "inconclusive"),
        ("pass_due_to_skip,0", {}, 0, "pass"),
        ("fail_accuracy,0", {"status": "fail_accuracy"}, 0, "expected failure"),
        ("fail_accuracy,0", {"status": "fail_accuracy", "breaks": 1}, 1, "FAIL"),
        ("fail_accuracy,0", {"status": "OOM"}, 1, "FAIL"),
        ("eager_2nd_run_OOM,0", {"status": "OOM"}, 0, "expected failure"),
        ("fail_to_run,0", {"breaks": 4}, 0, "improved"),
        ("running,", {"status": "running"}, 1, "FAIL"),
    ],
)
def test_accuracy_and_graph_breaks(check, row, result, code, verdict):
    got, text = check(f"{HEADER}toy,{row}\n", make_result(**result))
    assert (got, text[:17].strip()) == (code, verdict)


@pytest.mark.parametrize(
    ("row", "result", "code", "verdict"),
    [
        ("cpu,toy,8,1.3,80,1.3", {}, 0, "pass"),
        ("cpu,toy,8,1.3,80,1.3", {"status": "unchecked"}, 0, "pass"),
        ("cpu,toy,8,1.4,80,1.25", {}, 1, "FAIL"),
        ("cpu,toy,8,1.4,80,1.25", {"jitter": 0.1}, 3, "inconclusive"),
        ("cpu,toy,8,1.1,80,1.25", {}, 0, "improved"),
        ("cpu,toy,8,1.25,80,1.32", {}, 1, "FAIL"),
        ("cpu,toy,8,1.25,80,1.25", {"memory": None}, 3, "inconclusive"),
        ("cpu,toy,8,1.25,80,1.25", {"status": "fail_accuracy"}, 1, "FAIL"),
        ("cuda,toy,8,1.25,80,1.25", {}, 3, "inconclusive"),
        ("cpu,toy,8,0,,", {"status": "OOM"}, 0, "expected failure"),
    ],
)
def test_performance(check, row, result, code, verdict):
    got, text = check(f"{PERFORMANCE}{row}\n", make_result(**result))
    assert (got, text[:17].strip()) == (code, verdict)


def test_cpu_speedups_match_on_every_column(check):
    rows = (
        "#name,backend,data_type,shape,wrapper,perf_speedup_target\n"
        "toy,inductor,float32,static,default,1.25 # last measured\n"
        "toy,inductor,bfloat16,dynamic,cpp,2.0#likewise\n"
    )
    keys = {"precision": "bf16", "compile.dynamic": True, "compile.cpp_wrapper": True}
    assert check(rows, make_result(), make_result(compiled_ms=50, keys=keys))[0] == 0
    assert check(rows, make_result(compiled_ms=50), make_result(keys=keys))[0] == 1
    code, text = check(rows, make_result())
    assert code == 1
    assert "MISSING          toy inductor bfloat16 dynamic cpp: no result for line 3" in text


def test_rows_without_results_and_results_without_rows(check):
    assert check(f"{HEADER}toy,pass,0\nt5,fail_to_run,0\n", make_result())[0] == 1
    assert check(f"{HEADER}toy,pass,0\n", make_result(), make_result("t5"))[0] == 0
    assert check(f"{HEADER}toy,pass,0\n", make_result(), make_result("t5", status="OOM"))[0] == 1


def test_our_model_stands_in_for_a_torchbench_name_only_without_the_real_one(check):
    row = f"{HEADER}hf_Bert,pass,0\n"
    ours = make_result("bert", keys={"model.torchbench": "hf_Bert"})
    code, text = check(row, ours)
    assert (code, "hf_Bert (by bert)" in text) == (0, True)
    assert check(row, ours, make_result("hf_Bert", breaks=1))[0] == 1
    broken = make_result("bert", keys={"model.torchbench": "hf_Bert"}, breaks=5)
    assert check(row, broken, make_result("hf_Bert"))[0] == 0


def test_a_row_holds_for_every_point_and_repeat_of_its_model(check):
    ddp = make_result(keys={"parallel.name": "ddp"}, breaks=1)
    assert check(f"{HEADER}toy,pass,0\n", make_result(), ddp)[0] == 1
    assert check(f"{HEADER}toy,pass,0\n", make_result(), make_result(status="timeout"))[0] == 1
    assert check(f"{HEADER}toy parallel=fsdp,pass,0\ntoy parallel=ddp,pass,1\n", make_result(), ddp)[0] == 0
    code, text = check(None, ddp)
    assert (code, text.splitlines()[-1]) == (1, "1 MISSING, 1 pass")


CLEAN = "name,accuracy,graph_breaks,speedup\nhf_T5,pass,3,1.25\nbert,OOM,,\n"
SAVED = {
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "quoted decimal comma": CLEAN.replace("1.25", '"1,25"').encode(),
    "blank lines": CLEAN.replace("\n", "\n\n\n,,,\n").encode(),
    "title": f"Expected, by name; autumn\nsep=,\n\n{CLEAN}".encode(),
    "comments": (
        "# name,accuracy\n" + CLEAN.replace("1.25\n", "1.25 # it's 5\", or so\n  # t5,pass\n")
    ).encode(),
    "case and spaces": b"Name , ACCURACY , Graph Breaks, Speed-up\n"
    b"hf_T5 , Pass , 3.0, 1.25x\nbert,oom,n/a,-\n",
    "columns": b'note,speedup,name,graph_breaks,accuracy,\n"a, #1\nb",1.25,hf_T5,3,pass,\n,,bert,,OOM',
    "notes": b"name,note,accuracy,graph_breaks,speedup\nhf_T5,see #12,pass,3,1.25\nbert,#7,OOM,,\n",
    "joined files": CLEAN.replace("bert", CLEAN.splitlines()[0] + "\nbert").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(file, form):
    file.write_bytes(SAVED[form])
    assert [row.values for row in read_expected(file).rows] == [
        {"name": "hf_T5", "accuracy": "pass", "graph_breaks": 3, "speedup": 1.25},
        {"name": "bert", "accuracy": "OOM"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "has no rows"),
        ("toy,pass,0\n", "line 1: found no header"),
        (f"t5,pass,0\n{HEADER}toy,pass,0\n", "line 1: this looks like a row"),
        ("name,accuracy,graph_break\ntoy,pass,0\n", "Did you mean graph_breaks?"),
        ("name,accuracy,accuracy\ntoy,pass,pass\n", "line 1: the column accuracy is there twice"),
        (f"{HEADER}\ntoy,pas,0\n", "line 3: unknown status 'pas'. Did you mean pass?"),
        (f"{HEADER}toy,pass,two\n", "line 2: graph_breaks 'two' is not a number"),
        (f"{HEADER}toy,pass,#REF!\n", "line 2: graph_breaks '#REF!' is not a number"),
        ("name,speedup\ntoy,nan\n", "line 2: speedup 'nan' is not a number"),
        (f"{HEADER}toy,pass,-1\n", "line 2: graph_breaks '-1' is not a number"),
        (f"{HEADER}toy,pass,1.5\n", "line 2: graph_breaks '1.5' is not a whole number"),
        (f'{HEADER}toy,pass,"1,000"\n', "decimal comma or a thousands mark"),
        (f"{HEADER},pass,0\n", "line 2: the name is empty"),
        (f"{HEADER}toy;pass;0\n", "line 2: 'toy;pass;0' is no row"),
        (f'{HEADER}"toy,pass,0\nt5,pass,0\n', "line 2: a quotation mark is never closed"),
        (f"{HEADER}toy,pass,0\ntoy,pass,1\n", "line 3: toy has other values on line 2"),
        ("name,speedup\ntoy,1,25\n", "line 2: it has 3 cells where 2 are expected; a decimal comma"),
        (
            "toy,inductor,float32,statc,cpp,1\nt5,inductor,float32,static,cpp,1\n",
            "line 1: this looks like a row",
        ),
        ("toy,inductor,float32,static,cpp\n", "line 1: it has 5 cells where 6 are expected"),
        pytest.param(HEADER + "toy,pass,0\n" * MAX_ROWS, "more rows than the limit of 50,000", id="long"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(check, file, text, message):
    code, said = check(text, make_result())
    assert (code, message in said) == (2, True), said


def test_update_changes_only_the_rows_that_differ(check, file):
    before = (
        "Autumn\nName;Accuracy;Graph breaks;Speedup;Owner\n\n# slow\ntoy;OOM;0;1,5;ops # why\ngone;pass;1;;\n"
    )
    results = make_result(breaks=2), make_result("t5", status="OOM")
    assert check(before, *results, update=True)[0] == 0
    assert file.read_text() == before.replace("toy;OOM;0;1,5;", "toy;pass;2;1,25;") + "t5;OOM;0;0;\n"
    assert check(None, *results)[1].splitlines()[-1] == "1 MISSING, 1 expected failure, 1 pass"


def test_update_creates_a_file_that_then_passes(check, file):
    results = make_result(), make_result(keys={"parallel.name": "ddp"}, breaks=1), make_result("=1+1")
    assert check(None, *results, update=True)[0] == 0
    assert file.read_text().splitlines() == [
        "name,accuracy,graph_breaks,dev,task",
        "toy parallel=fsdp,pass,0,cpu,train",
        "toy parallel=ddp,pass,1,cpu,train",
        "'=1+1,pass,0,cpu,train",
    ]
    assert check(None, *results)[1].splitlines()[-1] == "3 pass"


def test_update_of_cpu_speedups(check, file):
    before = "toy,inductor,float32,static,default,3.0  # kept\n"
    assert check(before, make_result(), make_result(keys={"precision": "bf16"}), update=True)[0] == 0
    assert file.read_text() == before.replace("3.0", "1.25") + "toy,inductor,bfloat16,static,default,1.25\n"


def test_update_records_neither_an_unchecked_run_nor_into_a_damaged_file(check, file):
    before = f"{HEADER}toy,pass,0\n"
    code, text = check(before, make_result(status="unchecked", breaks=3), update=True)
    assert (code, "not recorded: toy: its accuracy was not checked" in text) == (1, True)
    assert file.read_text() == before
    assert check(before + "t5,?,0\n", make_result(breaks=3), update=True)[0] == 2
    assert file.read_text() == before + "t5,?,0\n"


@pytest.mark.parametrize("crash", ["fail_to_run", "OOM", "killed", "timeout", "running"])
def test_an_expected_failure_hides_no_other_in_any_order(check, crash):
    for statuses in set(itertools.permutations(["fail_accuracy", crash, crash])):
        code, text = check(f"{HEADER}toy,fail_accuracy,0\n", *(make_result(status=s) for s in statuses))
        assert (code, f"{crash} in 2 of 3 launches, expected fail_accuracy" in text) == (1, True)


@pytest.mark.parametrize(
    ("row", "repeat", "code"),
    [
        ("pass,0,1.25,1.25", {}, 0),
        ("pass,0,1.25,1.25", {"breaks": 1}, 1),
        ("pass,0,1.25,1.25", {"status": "unchecked"}, 1),
        ("pass,0,1.25,1.25", {"compression": 1.0}, 1),
        ("pass,0,,1.25", {"memory": None}, 3),
        ("pass,0,,", {"compiled_ms": None}, 3),
        ("fail_accuracy,0,,", {"status": "fail_accuracy"}, 0),
        ("fail_accuracy,0,,", {"status": "fail_accuracy", "breaks": 1}, 1),
        (",,0,", {"status": "OOM"}, 0),
        (",,0,", {"status": "killed"}, 1),
    ],
)
def test_one_repeat_of_three_counts(check, row, repeat, code):
    text = f"name,accuracy,graph_breaks,speedup,compression_ratio\ntoy,{row}\n"
    assert check(text, make_result(), make_result(**repeat), make_result())[0] == code


def test_a_row_may_expect_a_crashed_rank_but_not_a_cancelled_job(check):
    text, killed = f"{HEADER}toy,infra_error,0\n", make_result(status="killed")
    assert check(text, make_result(breaks=3))[1].startswith("improved")
    assert check(text, killed)[0] == 0
    assert check(text, make_result(status="fail_accuracy"))[0] == 1
    killed.error = Failure(None, "received SIGTERM")
    assert check(text, killed)[0] == 1


def test_a_row_also_holds_for_a_setup_with_a_longer_label(check):
    ddp = {"parallel.name": "ddp"}
    results = make_result(), make_result(keys=ddp), make_result(keys=ddp, variables={"OMP_X": "1"}, breaks=1)
    assert check(f"{HEADER}toy parallel=ddp,pass,0\n", *results)[0] == 1
    assert check(f"{HEADER}toy parallel=ddp,pass,0\ntoy parallel=ddp OMP_X=1,pass,1\n", *results)[0] == 0


@pytest.mark.parametrize(
    ("heading", "met", "missed"),
    [
        ("speedup (x)", "1.25", "2"),
        ("Min speed-up", "1.25", "2"),
        ("perf_speedup_target_c7i", "1.25", "2"),
        ("breaks", "2", "1"),
        ("Max GraphBreaks", "2", "1"),
        ("Compression [x]", "1.25", "2"),
        ("recompiles", "1", "0"),
    ],
)
def test_other_spellings_of_a_limit_are_read(check, heading, met, missed):
    result = make_result(breaks=2)
    result.compile.recompiles = 1
    assert check(f"name,accuracy,{heading}\ntoy,pass,{met}\n", result)[0] == 0
    assert check(f"name,accuracy,{heading}\ntoy,pass,{missed}\n", result)[0] == 1


def test_status_is_read_as_accuracy(check):
    text = "name,Status,graph_breaks\ntoy,pass,0\n"
    assert [check(text, make_result(status=status))[0] for status in ("pass", "unchecked")] == [0, 1]


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("status", "pass"),
        ("speedup (%)", "25"),
        ("max speedup", "2"),
        ("speedup (see note)", "2"),
        ("abs_latency", "80"),
        ("peak memory", "about 2 GiB"),
        ("tokens/s", "12,000"),
        ("Beschleunigung", ">= 1.2x"),
        ("outcome", "fail_accuracy"),
        ("parallel", "ddp"),
    ],
)
def test_a_column_that_looks_like_a_limit_is_refused_by_name(check, heading, cell):
    code, text = check(f'name,accuracy,{heading}\ntoy,pass,"{cell}"\n', make_result())
    assert (code, "line 1: the column" in text, repr(heading) in text) == (2, True, True), text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "name,accuracy,# breaks\ntoy,pass,0\n",
            "line 1: the column 3 (it has no heading) looks like a limit",
        ),
        ("name,latency\ntoy,5\n", "line 1: the column 'latency' looks like a limit"),
        ("t5,2.5\nname,speedup\ntoy,1\n", "line 1: this looks like a row"),
        (f"Autumn\nt5;pas;0\n{HEADER}toy,pass,0\n", "line 2: this looks like a row"),
        ("dev,name,batch_size,abs_latency\ncpu,toy,8,5\n", "none of dev, name, batch_size, abs_latency is"),
        ("dev,name,accuracy\ncpu.,toy,pass\n", "line 2: unknown dev 'cpu.'. Did you mean cpu?"),
        ("name,accuracy,mode\ntoy,pass,fast\n", "line 2: unknown task 'fast'"),
        ("#name,dtype,shape,wrapper,abs_latency\ntoy,amp,static,cpp,9\n", "'abs_latency' is no speed-up"),
    ],
)
def test_no_expectation_is_passed_over(check, text, message):
    code, said = check(text, make_result())
    assert (code, message in said) == (2, True), said


@pytest.mark.parametrize("update", [False, True])
def test_what_was_ignored_is_printed(check, update):
    text = "Autumn, by ops\nname,accuracy,Owner,ticket,speedup notes\ntoy,pass,Ann,4711,noisy\n#t5,pass,,,\n"
    code, said = check(text, make_result(), update=update)
    assert code == 0
    assert [line[17:] for line in said.splitlines() if line.startswith("ignored")] == [
        "column 'Owner', 'ticket', 'speedup notes': remarks",
        "line 1, a title: Autumn, by ops",
        "line 4, a comment: #t5,pass,,,",
    ]


CUDA, INFER = {"device": "cuda"}, {"task": "infer"}


@pytest.mark.parametrize(
    ("name", "text", "right", "wrong", "code"),
    [
        ("a.csv", "toy,inductor,float32,static,default,1.25\n", {}, CUDA, 1),
        ("a.csv", "toy,float32,static,default,1.25\n", {}, CUDA, 1),
        ("a.csv", "dev,name,accuracy\ncpu,toy,pass\n", {}, CUDA, 3),
        ("a.csv", "name,accuracy,Device\ntoy,pass,GPU\n", CUDA, {}, 3),
        ("a.csv", "name,accuracy,mode\ntoy,pass,Training\n", {}, INFER, 1),
        ("a.csv", "name,accuracy,task\ntoy,pass,infer\n", INFER, {"task": "generate"}, 1),
        ("inductor_torchbench_training.csv", f"{HEADER}toy,pass,0\n", CUDA, INFER, 1),
        ("inductor_torchbench_inference.csv", f"{HEADER}toy,pass,0\n", {"task": "generate"}, {}, 1),
        ("cpu_inductor_torchbench_inference.csv", f"{HEADER}toy,pass,0\n", INFER, INFER | CUDA, 1),
        ("expected_ci_speedup_inductor_torchbench_cpu.csv", "toy,float32,static,default,1\n", INFER, {}, 1),
        ("train.csv", f"{HEADER}toy task=infer,pass,0\n", INFER, {}, 1),
        ("train_cpu_offload.csv", f"{HEADER}toy,pass,0\n", CUDA, INFER, 1),
    ],
)
def test_a_result_meets_no_row_of_another_device_or_task(check, name, text, right, wrong, code):
    assert check(text, make_result(keys=right), name=name)[0] == 0
    got, said = check(text, make_result(keys=wrong), name=name)
    assert (got, "no result for line" in said) == (code, True)


@pytest.mark.parametrize(("task", "other"), [("train", "infer"), ("infer", "train")])
def test_the_catalogue_s_files_name_their_task(check, task, other):
    lines = (CHECKOUT / "expected" / f"{task}.csv").read_text().splitlines()
    text = "\n".join(line for line in lines if line.startswith(("name,", "toy,")))
    assert [check(text, make_result(keys={"task": each}))[0] for each in (task, other)] == [0, 1]


def test_cpu_speedups_without_a_back_end(check, file):
    before = "#name,data_type,shape,wrapper,perf_speedup_target_c7i\ntoy,float32,static,default,2.5\n"
    assert check(before, make_result(compiled_ms=40))[0] == 0
    assert check(before, make_result())[0] == 1
    assert check(before, make_result(), make_result(keys={"precision": "amp"}), update=True)[0] == 0
    assert file.read_text() == before.replace("2.5", "1.25") + "toy,amp,static,default,1.25\n"


@pytest.mark.parametrize(
    ("before", "results", "reason"),
    [
        (f"{HEADER}toy,pass,2\n", [{"status": "killed"}], "it ended as killed"),
        (HEADER, [{"status": "timeout"}], "it ended as timeout"),
        (f"{HEADER}toy,pass,2\n", [{"status": "fail_accuracy"}, {"status": "killed"}], "it ended as killed"),
        (f"{HEADER}toy,pass,2\n", [{"status": "OOM"}, {"status": "running"}], "it has not finished"),
        (f"{HEADER}toy,pass,2\n", [{}, {"status": "OOM"}], "its repeats end as OOM and pass"),
        (f"{HEADER}toy,pass,2\n", [{}, {"status": "OOM", "ranks": 4}], "give each a row of its own"),
        ("name,speedup\ntoy,1.5\n", [{"status": "OOM"}], "replace the speed-up 1.5 on line 2 with 0"),
        ("name,graph_breaks\ntoy,2\n", [{"status": "OOM"}], "no accuracy column"),
        ("toy,float32,static,default,2\n", [{"keys": CUDA}], "dev cuda, not cpu"),
    ],
)
def test_a_refused_update_loses_nothing(check, file, before, results, reason):
    code, text = check(before, *(make_result(**result) for result in results), update=True)
    assert (code, reason in text, file.read_text()) == (1, True, before), text


def test_update_keeps_the_limits_of_a_row_that_now_fails(check, file):
    before = "name,accuracy,graph_breaks,speedup\ntoy,pass,2,1.25\n"
    crashed = make_result(breaks=1)
    crashed.status = "OOM"  # it had counted only some of its breaks
    code, text = check(before, crashed, update=True)
    assert (code, "kept graph_breaks 2 and speedup 1.25" in text) == (0, True)
    assert file.read_text() == before.replace("pass", "OOM")
    later = crashed, make_result(breaks=2), make_result(breaks=3), make_result(compiled_ms=200)
    assert [check(None, result)[0] for result in later] == [0, 0, 3, 3]


def test_update_gives_another_device_a_row_of_its_own(check, file):
    before = "dev,name,speedup\ncpu,toy,3\n"
    assert check(before, make_result(keys=CUDA), update=True)[0] == 0
    assert file.read_text() == before + "cuda,toy,1.25\n"


def test_the_harness_s_scripts_find_a_number_in_every_cell(tmp_path):
    eager_only = {"compiled_ms": None, "keys": {"compile.name": "none"}}
    results = (
        make_result("good"),
        make_result("full", status="OOM"),
        make_result("wrong", status="fail_accuracy", breaks=2),
        make_result("eager", **eager_only),
        make_result("eager_full", status="OOM", **eager_only),
    )
    runs = str(save(tmp_path / "runs", *results))
    assert main(["report", runs, "--out", str(tmp_path)]) == 0
    accuracy, timed = (
        {row["name"]: row for row in csv.DictReader((tmp_path / name).read_text().splitlines())}
        for name in ("accuracy.csv", "performance.csv")
    )
    assert all(cell for row in (*accuracy.values(), *timed.values()) for cell in row.values())
    assert {name: row["speedup"] for name, row in timed.items()} == {
        "good": "1.25",
        "full": "0",
        "wrong": "0",
    }
    breaks = {name: row["graph_breaks"] for name, row in accuracy.items()}
    assert breaks == {"good": "0", "full": "0", "wrong": "2", "eager": "0", "eager_full": "0"}
    assert main(["check", runs, "--expected", str(tmp_path / "accuracy.csv")]) == 0


names = st.text('ab#=",;- é', min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.dictionaries(names, st.integers(0, 10**6), max_size=5))
def test_what_is_written_is_read_back(tmp_path_factory, breaks):
    expected = blank_expected(tmp_path_factory.getbasetemp() / "written.csv")
    for name, count in breaks.items():
        expected.rows.append(row := Row(0, [], {}))
        expected.set(row, "name", name)
        expected.set(row, "graph_breaks", count)
    expected.path.write_text(expected.text())
    assert {row.name: row.values["graph_breaks"] for row in read_expected(expected.path).rows} == breaks


@given(st.lists(st.sampled_from([HEADER, "toy", "pass", "static", "1", ".", *',;"#\n \t']), max_size=25))
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(text := "".join(pieces))
    try:
        expected = read_expected(path)
    except BadInput as error:
        assert str(error).startswith(str(path))
    else:
        assert expected.text() == text.rstrip("\n") + "\n"


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [
        ("夜間の試験で使う", "shift_jis"),
        ("太慢了需要检查", "gbk"),
        ("느려서 확인 필요", "euc_kr"),
        ("для ночных тестов", "koi8_r"),
        ("для ночных тестов", "cp1251"),
        ("Überprüfung nötig", "cp1252"),
    ],
)
def test_update_keeps_the_bytes_of_comments_even_if_they_are_too_short_to_guess(
    check, file, comment, encoding
):
    text = f"# {comment}\n{HEADER}toy,pass,2 # {comment}\n"
    file.write_text(text, encoding)
    code, output = check(None, make_result(breaks=1), update=True)
    assert (code, file.read_bytes()) == (0, text.replace("pass,2", "pass,1").encode(encoding))
    assert output.count(f"{file} is not UTF-8, and was read as") == 1
