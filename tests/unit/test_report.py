import csv
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_results import MIB, made_sweep, make_result, save
from markdown_it import MarkdownIt

from distbench.cli import main
from distbench.views.report.markdown import escape
from distbench.views.report.standings import Entry, mark_best_trade_offs

HOSTILE = "=</script><img src=x onerror=\"document.title='ran'\"><a href='//x'>|*b*</a> @all &lt;"


def report(folder, *results):
    assert main(["report", str(save(folder / "runs", *results)), "--out", str(folder / "out")]) == 0
    return folder / "out"


def rows(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def three_ways():
    return [
        make_result(),
        make_result(keys={"parallel.name": "ddp"}, eager_ms=50, compiled_ms=40, memory=3000 * MIB, breaks=2),
        make_result(keys={"parallel.name": "fsdp1"}, eager_ms=10, compiled_ms=5, status="fail_accuracy"),
    ]


def test_the_csv_files_have_the_upstream_columns_and_units(tmp_path):
    out = report(
        tmp_path, make_result("hf_T5", memory=2_500_000_000, breaks=2), make_result("bert", status="OOM")
    )
    assert (out / "accuracy.csv").read_text().splitlines() == [
        "dev,name,batch_size,accuracy,calls_captured,unique_graphs,graph_breaks,unique_graph_breaks,"
        "compilation_latency,task,backend",
        "cpu,bert,8,OOM,0,0,0,0,0,train,inductor",
        "cpu,hf_T5,8,pass,55,3,2,1,20,train,inductor",
    ]
    assert (out / "performance.csv").read_text().splitlines() == [
        "dev,name,batch_size,speedup,abs_latency,compilation_latency,compression_ratio,eager_peak_mem,"
        "dynamo_peak_mem,calls_captured,unique_graphs,graph_breaks,unique_graph_breaks,task,backend",
        "cpu,bert,8,0,0,0,0,0,0,0,0,0,0,train,inductor",
        "cpu,hf_T5,8,1.25,80,20,1.25,2.5,2,55,3,2,1,train,inductor",
    ]


def test_repeats_share_a_row(tmp_path):
    out = report(tmp_path, *(make_result(compiled_ms=ms) for ms in (25, 50, 100)))
    (row,) = rows(out / "performance.csv")
    assert (row["name"], row["abs_latency"], row["speedup"]) == ("toy", "50", "2")


def test_a_sweep_gets_one_row_a_name_and_passes_against_its_own_files(tmp_path, capsys):
    out = report(tmp_path, *(result for result in made_sweep(100) if result.status != "unchecked"))
    for name in ("accuracy.csv", "performance.csv"):
        assert len({row["name"] for row in rows(out / name)}) == 98
        assert main(["check", str(tmp_path / "runs"), "--expected", str(out / name)]) == 0
        assert capsys.readouterr().out.endswith("4 expected failure, 94 pass\n")


def test_setups_on_a_file_that_changed_under_its_name_do_not_compete(tmp_path):
    results = (make_result(compiled_ms=ms, digests={"data": data}) for ms, data in ((80, "a"), (40, "b")))
    text = (report(tmp_path, *results) / "report.md").read_text()
    assert "2 runs of 2 setups" in text
    assert "12,800 tokens/s by toy digests.data=a" in text
    assert "25,600 tokens/s by toy digests.data=b" in text


def test_a_winner_that_stalls_or_diverges_comes_with_a_caution(tmp_path):
    result = make_result()
    result.compiled.samples_ms = [80.0] * 6 + [800.0] * 4
    result.quality.first_loss, result.quality.last_loss = 2.0, 90.0
    text = (report(tmp_path, result) / "report.md").read_text()
    assert "4 of 10 steps took 10.0 times the median." in text
    assert "training raised the loss on the first batch from 2 to 90." in text


def test_the_markdown_says_what_won_and_a_wrong_run_cannot_win(tmp_path):
    text = (report(tmp_path, *three_ways()) / "report.md").read_text()
    assert "3 runs of 3 setups: 2 passed, 1 failed." in text
    assert "25,600 tokens/s by toy parallel=ddp, compiled with inductor" in text
    assert (
        "2.00x (95%: 1.74 to 2.30) as fast as the next setup, toy parallel=fsdp, compiled with inductor.\n"
        in text
    )
    assert "with 800.00 MiB against 2.34 GiB, at 50% of the speed" in text
    assert "- **toy parallel=fsdp1**: fail_accuracy" in text


def test_a_narrow_lead_is_called_noise_and_other_work_does_not_compete(tmp_path):
    results = make_result(), make_result(keys={"parallel.name": "ddp"}, compiled_ms=79)
    others = make_result(keys={"model.config.width": 8}, compiled_ms=1), make_result(ranks=8)
    text = (report(tmp_path, *results, *others) / "report.md").read_text()
    assert text.count("tokens/s by") == 3
    (lead,) = (line for line in text.splitlines() if "the next setup" in line)
    assert lead.startswith("  - 1.01x") and lead.endswith("That is within the noise.")


def test_the_markdown_fits_a_comment(tmp_path):
    text = (report(tmp_path, *made_sweep(500)) / "report.md").read_text()
    assert len(text) < 65_536
    shown = sum(line.startswith("| ") for line in text.splitlines()) - 2
    assert f"{500 - shown} more are in report.html." in text


@given(st.text("a_*`[]()<>&|\\~!#@:/. ", max_size=20))
def test_escaped_text_renders_as_itself(text):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(f"| h | i |\n|---|---|\n| a {escape(text)} a | z |")
    cell, last = [token.children for token in tokens if token.type == "inline"][2:]
    assert {token.type for token in cell} == {"text"}
    assert "".join(token.content for token in cell).replace("\u200b", "") == f"a {' '.join(text.split())} a"
    assert last[0].content == "z"


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), max_size=12))
def test_best_trade_offs_are_those_that_nothing_beats(points):
    points.sort(key=lambda point: (-point[0], point[1]))
    entries = [Entry(None, "", "eager", [rate], rate, memory) for rate, memory in points]
    mark_best_trade_offs(entries)
    beaten = [
        any(r >= rate and m <= memory for r, m in set(points) - {(rate, memory)}) for rate, memory in points
    ]
    assert [not entry.best_trade_off for entry in entries] == beaten


def test_a_file_in_place_of_the_folder_is_refused(tmp_path, capsys):
    (tmp_path / "out").write_text("mine")
    assert main(["report", str(save(tmp_path / "runs", make_result())), "--out", str(tmp_path / "out")]) == 2
    assert "cannot write to" in capsys.readouterr().err
    assert (tmp_path / "out").read_text() == "mine"


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not found:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("Chromium is not on PATH; launch/install-chromium installs it")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens the report of some results offline. The page may neither fail nor ask for anything."""
    context = browser.new_context(offline=True)
    context.set_default_timeout(120_000)
    page, problems = context.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("/report.html") or problems.append(request.url))

    def load(*results):
        page.goto((report(tmp_path, *results) / "report.html").as_uri())
        return page

    yield load
    context.close()
    assert problems == []


def traces(page, section):
    """What Plotly has drawn there, by name."""
    page.wait_for_selector(f"#{section} .main-svg .trace", state="attached")
    return {trace.get("name"): trace for trace in page.eval_on_selector(f"#{section} .chart", "c => c.data")}


def test_the_page_draws_the_figures_and_sorts(open_page):
    page = open_page(*three_ways(), make_result(ranks=4, eager_ms=125, compiled_ms=100))
    assert page.locator("h2").first.inner_text() == "What won"
    assert "toy parallel=ddp world_size=2, compiled with inductor" in page.inner_text("#winners")

    best = traces(page, "trade-offs")["best trade-off"]
    assert best["y"] == [20480, 25600, 12800]
    assert best["x"] == pytest.approx([800 / 1024, 2400 / 1024, 800 / 1024])
    faster = traces(page, "speedups")["faster"]
    assert (faster["x"], faster["error_x"]["array"]) == ([1.25] * 3, pytest.approx([0.0125] * 3))
    curve = traces(page, "scaling")["toy parallel=fsdp, compiled"]
    assert (curve["x"], curve["y"]) == ([2, 4], [12800, 20480])
    assert curve["hovertext"][1].endswith("80% of ideal")
    assert max(traces(page, "memory")["optimizer"]["x"]) == pytest.approx(750 / 1024)
    cells = page.locator("#accuracy tbody td").all_inner_texts()
    assert cells == ["toy", "pass, 2 breaks", "pass, 0 breaks", "fail_accuracy, 0 breaks"]

    def sorted_by_speed():
        page.click("#table th:has-text('eager tokens/s')")
        return page.locator("#table tbody td:nth-child(4)").all_inner_texts()

    assert sorted_by_speed() == ["20,480", "16,384", "10,240", "-"]
    assert sorted_by_speed() == ["10,240", "16,384", "20,480", "-"]
    page.click("#table a:has-text('parallel=ddp')")
    opened = page.inner_text("#runs details[open]")
    assert "torchrun --nproc-per-node 2 -m distbench model=toy parallel=ddp" in opened
    assert "versions.torch: 2.13.0" in opened


def test_a_page_of_200_runs_narrows_to_one_workload(open_page):
    page = open_page(*made_sweep(200))
    assert page.locator("#table tbody tr:visible").count() == 200
    assert len(traces(page, "trade-offs")["compiled"]["x"]) == 192
    page.select_option("#workload", label="t5 task=train seq_len=64")
    assert page.locator("#table tbody tr:visible").count() == 40
    assert page.locator("#failures article:visible").count() == 1
    assert len(traces(page, "trade-offs")["compiled"]["x"]) == 39


def test_a_page_without_figures_says_so(open_page):
    page = open_page(make_result(status="running"))
    assert "No good run was timed." in page.inner_text("#winners")
    assert "it has not finished" in page.inner_text("#failures")
    assert page.locator(".chart:visible").count() == 0


def test_names_and_messages_stay_text(open_page, tmp_path):
    page = open_page(make_result(HOSTILE), make_result("t5", status="OOM", message=HOSTILE))
    traces(page, "speedups")
    assert page.title() == "distbench report"
    assert page.locator("main img, .chart svg a, main a:not([href^='#']):not(.modebar-btn)").count() == 0
    assert HOSTILE in page.inner_text("#winners")
    assert HOSTILE in page.inner_text("#failures")
    assert "".join(page.text_content("#speedups .ytick").split()) == "".join(HOSTILE.split())
    assert rows(tmp_path / "out" / "accuracy.csv")[0]["name"] == f"'{HOSTILE}"
    rendered = MarkdownIt("commonmark").enable("table").render((tmp_path / "out" / "report.md").read_text())
    assert not any(markup in rendered for markup in ("<img", "<a ", "<em>", "</script", "@all"))
