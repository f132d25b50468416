import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_results import make_result, save

from distbench.cli import main
from distbench.errors import BadInput
from distbench.results.gates.expected import MAX_ROWS, Row, blank_expected, read_expected

HEADER = "name,accuracy,graph_breaks\n"
PERFORMANCE = "dev,name,batch_size,speedup,abs_latency,compression_ratio\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "expected.csv"


@pytest.fixture
def check(tmp_path, file, capsys):
    """Returns the exit code and all that was printed. A text of None keeps the file as it is."""

    def run(text, *results, update=False):
        if text is not None:
            file.write_text(text)
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        runs = save(tmp_path / "runs", *results)
        code = main(["check", str(runs), "--expected", str(file), *["--update"] * update])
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
    results = make_result(breaks=2), make_result("t5", status="timeout")
    assert check(before, *results, update=True)[0] == 0
    assert file.read_text() == before.replace("toy;OOM;0;1,5;", "toy;pass;2;1,25;") + "t5;timeout;;0;\n"
    assert check(None, *results)[1].splitlines()[-1] == "1 MISSING, 1 expected failure, 1 pass"


def test_update_creates_a_file_that_then_passes(check, file):
    results = make_result(), make_result(keys={"parallel.name": "ddp"}, breaks=1), make_result("=1+1")
    assert check(None, *results, update=True)[0] == 0
    assert file.read_text() == f"{HEADER}toy parallel=fsdp,pass,0\ntoy parallel=ddp,pass,1\n'=1+1,pass,0\n"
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
