"""Text as people save it gives the same tokens."""

import codecs
import gzip
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distbench.data.corpus import read_tokens
from distbench.errors import BadInput

LINES = ["Café “quoted” costs €5.", "  An indented line", "{not JSON}"]
CLEAN = "".join(f"{line}\n" for line in LINES)
RECORDS = "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in LINES)


def characters(text):
    return [ord(character) for character in text]


def read(path, wanted=10_000):
    return "".join(map(chr, read_tokens(path, characters, wanted)))


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip("\n").encode(),
        lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode("cp1252"),
    ],
)
@pytest.mark.parametrize(("name", "text"), [("a.txt", CLEAN), ("a.jsonl", RECORDS), ("a.txt", RECORDS)])
def test_every_way_of_saving_reads_the_same(tmp_path, save, name, text):
    (tmp_path / name).write_bytes(save(text))
    assert read(tmp_path / name) == CLEAN


line = st.text(st.characters(exclude_categories=("Cc", "Cs", "Cf")), max_size=30).map(
    lambda text: f"a {text}"
)


@given(st.lists(line, min_size=1, max_size=20), st.integers(1, 300), st.sampled_from(["utf-8", "utf-16"]))
def test_a_short_read_is_the_start_of_a_long_one(tmp_path_factory, lines, wanted, encoding):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert read(path, wanted) == "".join(f"{line}\n" for line in lines)[:wanted]


def test_windows_1252_that_begins_late(tmp_path):
    text = "plain\n" * 5000 + "é\n"
    (tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert read(tmp_path / "a.txt", 10**6) == text


def test_huge_file_of_one_line_is_read_only_as_far_as_needed(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("word " * 100_000)
    os.truncate(path, 2**36)  # sparse; reading it all would not fit in memory
    seen = []

    def encode(text):
        seen.append(len(text))
        return characters(text)

    assert len(read_tokens(path, encode, 1000)) == 1000
    assert sum(seen) < 100_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        ("a.jsonl", b'{"content": "a", "id": 1}', 'line 1 has no "text" field, only: content, id'),
        ("a.jsonl", b'{"text": 5}', "not a string"),
        ("a.json", b'[{"text": "a"}]', "not an object"),
        ("a.txt", gzip.compress(b"a"), "gzip"),
        ("a.txt", bytes(range(256)), "not a text file"),
        ("a.txt", "abc".encode("utf-16")[:-1], "damaged"),
    ],
)
def test_unreadable_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read(tmp_path / name)


def test_missing_file_folder_and_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (
        ("gone", "does not exist"),
        ("", "not a regular file"),
        ("pipe", "not a regular file"),
    ):
        with pytest.raises(BadInput, match=message):
            read(tmp_path / name)
