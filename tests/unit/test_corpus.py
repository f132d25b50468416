"""Text as people save it gives the same tokens."""

# ruff: noqa: RUF001

import codecs
import gzip
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distbench.common.textfile import HEAD_BYTES
from distbench.data.corpus import corpus_notes, read_pieces, read_tokens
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


JAPANESE = (
    "朝早く起きて、川に沿って駅まで歩きました。\n電車はいつもより空いていて、窓から山がよく見えました。\n"
)
CHINESE = "我们早上沿着河边走到车站，路上的人还不多。\n火车开动以后，可以从窗户看到远处的山和田地。\n"
KOREAN = (
    "아침 일찍 일어나서 강을 따라 역까지 걸었습니다.\n기차는 평소보다 한산했고 창밖으로 산이 보였습니다.\n"
)
RUSSIAN = "Утром мы шли вдоль реки до самой станции.\nПоезд был почти пустой, и из окна были видны горы.\n"
NATIONAL = {
    "Shift-JIS": (JAPANESE, "shift_jis"),
    "GBK": (CHINESE, "gbk"),
    "EUC-KR": (KOREAN, "euc_kr"),
    "Windows-1251": (RUSSIAN, "cp1251"),
    "KOI8-R": (RUSSIAN, "koi8_r"),
    "Windows-1252": ("The mill’s wheel doesn’t turn, and it’s late.\n", "cp1252"),
    "UTF-16": (JAPANESE, "utf-16"),
}


@pytest.mark.parametrize("copies", [1, 500])
@pytest.mark.parametrize("name", NATIONAL)
def test_another_encoding_gives_the_tokens_of_its_utf8_twin_and_is_named(tmp_path, name, copies):
    text, encoding = NATIONAL[name]
    saved, twin = tmp_path / "saved.txt", tmp_path / "twin.txt"
    saved.write_text(text * copies, encoding)
    twin.write_text(text * copies, "utf-8")
    assert read(saved, 10**6) == read(twin, 10**6) == text * copies
    assert corpus_notes(saved) == [f"{saved} is not UTF-8, and was read as {name}"]
    assert corpus_notes(twin) == []


@pytest.mark.parametrize(
    "text",
    ["ações não são\n", "déjà vu à côté\n" * 200, "±5 µs\n", "# модель\nsteps: 3\n", "\x1b[1mé\x1b[0m\n"],
)
def test_utf8_is_never_taken_for_an_encoding_that_looks_tidier(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert read(tmp_path / "a.txt") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ações não são\n", "cp1252"),
        ("déjà vu à côté\n" * 200, "cp1252"),
        ("# модель\nsteps: 3\n", "cp1251"),
        ("# модель\nsteps: 3\n", "koi8_r"),
        (KOREAN + "똠방각하\n", "cp949"),
    ],
    ids=range(5),
)
def test_a_code_page_is_told_from_a_few_words(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_text(text, encoding)
    assert read(tmp_path / "a.txt") == text


@pytest.mark.parametrize("encoding", ["utf-8", "shift_jis"])
@pytest.mark.parametrize("size", [5000, HEAD_BYTES + 5000])
def test_a_file_that_is_cut_inside_a_character(tmp_path, encoding, size):
    text = JAPANESE * (size // len(JAPANESE.encode(encoding))) + "終わり"
    (tmp_path / "a.txt").write_bytes(text.encode(encoding)[:-1])
    assert "".join(read_pieces(tmp_path / "a.txt")) == text[:-1] + "\n"


def test_utf8_may_begin_beyond_the_sample(tmp_path):
    text = "plain words\n" * (HEAD_BYTES // 10) + "café\n"
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert ("".join(read_pieces(tmp_path / "a.txt")), corpus_notes(tmp_path / "a.txt")) == (text, [])


def test_utf8_of_one_long_line_without_a_space(tmp_path):
    text = CHINESE.replace("\n", "") * (HEAD_BYTES // 100)
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert read(tmp_path / "a.txt", 100) == text[:100]


def test_an_encoding_that_changes_beyond_the_sample_is_refused_with_its_place(tmp_path):
    (tmp_path / "a.txt").write_bytes(
        (b"a" * 1023 + b"\n") * (HEAD_BYTES // 1024) + "café noir".encode("cp1252")
    )
    with pytest.raises(BadInput, match=f"mixes encodings at byte {HEAD_BYTES + 3:,}"):
        list(read_pieces(tmp_path / "a.txt"))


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
        ("train.bin", b"".join((n * n % 50257).to_bytes(2, "little") for n in range(999)), "not a text file"),
        ("a.txt", "abc".encode("utf-16")[:-1], "damaged"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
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
