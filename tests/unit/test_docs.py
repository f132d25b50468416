"""The manual against the product: its links resolve, its examples parse and fit, and it names all keys."""

import importlib
import json
import math
import re
import shlex
import shutil
import sys
from dataclasses import fields
from itertools import product, takewhile
from pathlib import Path

import pytest
from paths import CHECKOUT

from distbench.cli import COMMANDS, main
from distbench.commands.arguments import read_arguments
from distbench.config.grid import expand
from distbench.config.hardware import Hardware
from distbench.config.schema import known_keys
from distbench.errors import BadInput, unknown
from distbench.jobs.booking import SLURM_KEYS

PAGES = {
    path.relative_to(CHECKOUT).as_posix(): path.read_text(encoding="utf-8")
    for path in [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
}
BLOCK = re.compile(r"^ *```\w*\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# The ways to start distbench. Each match ends where its arguments begin.
START = re.compile(
    r"\s*(?:\w+=\S*\s+)*(?:"
    r"(?P<cli>distbench|\S*python3? -m distbench\.cli)"
    r"|(?P<benchmark>(?:torchrun(?: \S+)*?|\S*python3?) -m distbench)"
    r"|(?P<run>launch/run|sbatch .*distbench\.sbatch)"
    r")(?=\s|$)"
)
MOST_POINTS = 2  # of one sweep, since composing a config takes a tenth of a second


def prose(text):
    return BLOCK.sub("", text)


def anchors(text):
    """The anchors that GitHub gives the headings. A repeated heading gets a number."""
    found = set()
    for heading in re.findall(r"^#+ (.+)$", prose(text), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.add(next(name for name in (slug, *(f"{slug}-{n}" for n in range(1, 99))) if name not in found))
    return found


def links(page):
    """Each relative link of a page, as written, with the file and the anchor that it points to."""
    text = re.sub(r"`[^`\n]*`", "", prose(page.read_text(encoding="utf-8")))
    for link in re.findall(r"\]\(([^)\s]+)\)", text):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path if path else page).resolve(), anchor


def broken_links(page):
    return [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target.read_text(encoding="utf-8")))
    ]


def command_lines(text):
    lines = (line for block in BLOCK.findall(text) for line in block.replace("\\\n", " ").splitlines())
    return [line.strip() for line in lines if START.match(line)]


def parse(line):
    """Reads a shell line as distbench would, and runs nothing. Raises BadInput if it would be refused."""
    start = START.match(line)
    lexer = shlex.shlex(line[start.end() :], posix=True, punctuation_chars="|&;<>")
    lexer.whitespace_split = True
    words = list(takewhile(lambda word: word.strip("|&;<>"), lexer))
    if start["benchmark"]:
        return read_arguments(words)
    name, *rest = words if start["cli"] else ["run", *words]
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    return importlib.import_module(f"distbench.commands.{name}").parse(rest)


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        parse(f"distbench {command} --help")
    return capsys.readouterr().out


def undocumented(keys):
    """The keys that no reference page has in backticks, alone or with a value."""
    text = "".join(prose(text) for name, text in PAGES.items() if Path(name).parent == Path("docs"))
    return sorted(set(keys) - set(re.findall(r"`([\w.-]+)[`= ]", text)))


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """Works in a folder with the YAML files that the manual shows. Each has its path in its first line."""
    for block in BLOCK.findall("\n".join(PAGES.values())):
        if named := re.match(r"# (myconf/[\w/]+\.yaml)\n", block):
            (tmp_path / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / named[1]).write_text(block)
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    shutil.copy(CHECKOUT / "examples" / "chat.jsonl", tmp_path)
    for name in ("one-node", "winner"):  # for --from
        (measured := tmp_path / "outputs" / name).mkdir(parents=True)
        shutil.copy(CHECKOUT / "tests" / "fixtures" / "result_v1.json", measured / "result.json")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # --config-dir adds to it

    def sample(settings, *more):
        """Keeps every point of a sweep that lists its values, and a few of one that a file or glob makes."""
        grid = expand(settings, *more)
        is_made = "sweep" in settings or any(text.startswith("glob(") for text in settings.values())
        return grid[:MOST_POINTS] if is_made else grid

    monkeypatch.setattr("distbench.commands.sweep.expand", sample)


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    assert broken_links(CHECKOUT / name) == []


def test_a_missing_file_or_anchor_is_a_broken_link(tmp_path):
    (tmp_path / "other.md").write_text("# The `gate`, twice\n\n## The gate twice\n\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#the-gate-twice", "other.md#the-gate-twice-1", "#own", "https://example.org"]
    bad = ["gone.md", "other.md#gone", "other.md#comment", "#the-gate-twice"]
    (tmp_path / "page.md").write_text("# Own\n\n" + " ".join(f"[`a`]({link})" for link in good + bad))
    assert broken_links(tmp_path / "page.md") == bad


def test_the_readme_leads_to_every_page():
    linked = {target for _, target, _ in links(CHECKOUT / "README.md")}
    assert [name for name in PAGES if (CHECKOUT / name).resolve() not in linked] == ["README.md"]


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if command_lines(text)])
def test_command_lines_parse(name, readers_folder):
    refused = {}
    for line in command_lines(PAGES[name]):
        try:
            parse(line)
        except BadInput as error:
            refused[line] = str(error)
    assert refused == {}


def examples_on_hardware():
    """The lines that name a GPU and search nothing, as `plan` takes them, with the fewest ranks of each."""
    fewest = {}
    for line in command_lines("\n".join(PAGES.values())):
        named = re.search(r"hardware=(\w+)|gpus.per.node=(\w+):|# on \d+ (\w+)s$", line)
        if not named or " tune " in line:
            continue
        words = shlex.split(line, comments=True)
        pairs = dict(
            word.lstrip("-").replace("-per-", "_per_").split("=", 1) for word in words if "=" in word
        )
        counts = [pairs.get(key, "1") for key in ("world_size", "nodes")]
        counts.append(pairs.get("nproc") or pairs.get("gpus_per_node", "1").rpartition(":")[2])
        ranks = math.prod(min(map(int, count.split(","))) for count in counts)
        if pairs.get("batch_size") == "auto":  # which fits if its first size does
            pairs["batch_size"] = "1"
        own = sorted(pairs.keys() & {"model", "parallel", *known_keys()} - {"output_dir", "device"})
        for values in product(*(pairs[key].split(",") for key in own)):
            keys = (f"hardware={named[named.lastindex].lower()}", *map("{}={}".format, own, values))
            keys = tuple(key for key in keys if key != "parallel=fsdp")  # the default
            fewest[keys] = min(ranks, fewest.get(keys, ranks))
    return [" ".join([*keys, f"world_size={ranks}"]) for keys, ranks in fewest.items()]


@pytest.mark.parametrize("keys", examples_on_hardware())
def test_an_example_fits_its_hardware(keys, readers_folder, capsys):
    assert main(["plan", "--json", "--config-dir", "myconf", *keys.split()]) == 0
    too_large = keys == "hardware=h100 model=llama3_70b world_size=64"  # the guide shows that it is
    assert json.loads(capsys.readouterr().out)["fits"] != too_large


@pytest.mark.parametrize("command", [*COMMANDS, ""])
def test_help_ends_with_examples_that_parse(command, readers_folder, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")  # argparse wraps to it
    text = help_of(command, capsys) if command else (main(["--help"]), capsys.readouterr().out)[1]
    lines = text.partition("\n\nexamples:\n")[2].splitlines()
    assert len(lines) >= 4 and all(line.startswith("# ") for line in lines[::2])
    for _, line in zip(lines[::2], lines[1::2], strict=True):
        assert line.startswith(f"distbench {command}")
        parse(line)


def test_every_command_has_an_example():
    lines = command_lines("\n".join(PAGES.values()))
    assert {line.split()[1] for line in lines if line.startswith("distbench ")} == set(COMMANDS)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("distbench benchmark model=llama", "unknown command 'benchmark'"),
        ("distbench run model=llama stepz=3  # a comment", "stepz"),
        ("distbench run model=llama \\\n    precision=fp12", "precision"),
        ("distbench run task=infer checkpointing=full", "needs task=train"),
        ("distbench sweep parallel=fsdp,zero,ddp", "zero"),
        ("distbench submit nodes=2 partiton=gpu", "partiton"),
        ("distbench plan hardware=h100 hardware.speed=1 --json > plan.json", "speed"),
        ("distbench tune budget=soon", "soon"),
        ("distbench compare before after --strict", "--strict"),
        ("distbench check results", "--expected"),
        ("python -m distbench.cli report results --output report", "--out"),
        ("torchrun --nproc-per-node 2 -m distbench model=lama", "lama"),
        ("OMP_NUM_THREADS=1 .venv/bin/python -m distbench nproc=2", "nproc"),
        ("launch/run size=small", "size"),
        ("sbatch --nodes=2 slurm/distbench.sbatch modle=llama", "modle"),
    ],
)
def test_a_wrong_command_line_is_found_and_refused(line, named, readers_folder):
    [found] = command_lines(f"Run it:\n\n```sh\nls\n{line}\n```\n")
    with pytest.raises(BadInput, match=named):
        parse(found)


def test_every_key_of_a_run_is_documented():
    assert undocumented([*known_keys(), "compile.magic"]) == ["compile.magic"]


def test_every_key_of_hardware_is_documented():
    assert undocumented(f"hardware.{entry.name}" for entry in fields(Hardware)) == []


def test_every_key_and_option_of_a_command_is_documented(capsys):
    text = "\n".join(help_of(command, capsys) for command in COMMANDS)
    keys = {*re.findall(r"(?<![\w.-])([a-z][\w.]*[a-z])=", text), *SLURM_KEYS}
    assert {"nproc", "repeats", "nodes", "world_size", "memory_limit", "budget", "max_runs"} <= keys
    options = set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE))
    assert {"--retry", "--across", "--config-dir"} <= options
    assert undocumented(keys | options) == []
