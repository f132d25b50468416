"""Digests of the files that a config only names: the data, a hub model's files and the user's code.

They tell other work under the same name. Only files go in, never what a library makes of them, so an
upgrade of torch, transformers or distbench changes none. Stored results hold them: to digest something
in another way, give it another name.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from distbench.common.textfile import open_text, read_text
from distbench.config.schema import Config, ModelConfig
from distbench.data.corpus import read_pieces
from distbench.data.packing import CHATS, data_path, resolve_packing
from distbench.data.records import numbered_lines
from distbench.errors import BadInput
from distbench.models.repository import cached_files
from distbench.models.stored import WEIGHT_FILES, in_safetensors
from distbench.workload.sources import canonical_source, files_behind, with_imports

UNREADABLE = "unreadable"
MOST_TEXT_CHARACTERS = 2**26  # 8 for each token that the longest run reads
_MOST_WEIGHT_BYTES = 2**26
_MOST_WEIGHT_READS = 4096
_MOST_JSON_CHARACTERS = 100_000_000
_DIGEST_CHARACTERS = 16
_SAVER_KEYS = ("transformers_version", "_name_or_path", "_commit_hash")  # who saved a config, and from where
_END_TOKEN_KEYS = ("decoder_start_token_id", "eos_token_id")
_REMOTE_CLASSES = (
    "Config",
    *(f"ModelFor{h}" for h in ("CausalLM", "MaskedLM", "Seq2SeqLM", "SpeechSeq2Seq")),
)
# transformers takes the first that exists.
_TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)


def find_digests(config: Config) -> dict[str, str]:
    """Call it once the model's files are fetched and its modules imported. It never uses the network."""
    model, readers = config.model, dict[str, Callable[[], Iterable[bytes]]]()
    form, packing = None, "stream"
    with suppress(BadInput):
        form, packing, _ = resolve_packing(config)
    if config.data != "synthetic":
        readers["data"] = partial(_lines if form in CHATS else _text, data_path(config))
    if form == "text" and packing != "stream":  # the text alone does not say where its records end
        readers["examples"] = partial(_lines, data_path(config))
    if model.hub:
        on_hub = {
            "hub_config": (True, _hub_config),
            "tokenizer": (config.data != "synthetic", _tokenizer),
            "chat_template": (form in CHATS, _chat_template),
            "end_tokens": (config.generates, _end_tokens),
            "weights": (model.pretrained, _weights),
            "model_source": (model.trust_remote_code, _remote_code),
        }
        readers |= {name: partial(read, model) for name, (wanted, read) in on_hub.items() if wanted}
    for name, function in (("model_source", model.build), ("batch_source", model.batch)):
        if function:
            readers[name] = partial(_own_code, function)
    return {name: digest for name, read in readers.items() if (digest := _digest(read))}


def _digest(read: Callable[[], Iterable[bytes]]) -> str | None:
    """None if there is nothing to digest, as for a model of the catalogue."""
    total, empty = hashlib.sha256(), True
    try:
        for chunk in read():
            total.update(chunk)
            empty = False
    except Exception:  # a digest must not cost the measurement
        return UNREADABLE
    return None if empty else total.hexdigest()[:_DIGEST_CHARACTERS]


def _text(path: Path) -> Iterator[bytes]:
    """The text as a run reads it, up to a length that depends on no setting."""
    left = MOST_TEXT_CHARACTERS
    with suppress(BadInput):  # damage that lies beyond what the run reads
        for piece in read_pieces(path):
            yield piece[:left].encode(errors="replace")
            if (left := left - len(piece)) <= 0:
                return


def _lines(path: Path) -> Iterator[bytes]:
    """The records as they are written, since parsing as many would take seconds."""
    left = MOST_TEXT_CHARACTERS
    with suppress(BadInput), open_text(path) as stream:
        for _, line in numbered_lines(stream, path):
            yield f"{line[:left]}\n".encode(errors="replace")
            if (left := left - len(line)) <= 0:
                return


def _own_code(function: str) -> Iterator[bytes]:
    return _code(files_behind(function))


def _code(files: Iterable[Path]) -> Iterator[bytes]:
    # By name and not by path, since each checkout lies elsewhere.
    for entry in sorted((file.name, canonical_source(file)) for file in files):
        yield repr(entry).encode()


def _hub_file(model: ModelConfig, *names: str) -> Path:
    """The first of these that the folder, or the hub's local cache, holds."""
    if found := next(filter(None, map(cached_files(model).cached, names)), None):
        return found
    raise FileNotFoundError(names[0])


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(read_text(path, _MOST_JSON_CHARACTERS), object_hook=_without_saver)


def _without_saver(entry: dict[str, Any]) -> dict[str, Any]:
    renamed = {"torch_dtype": "dtype"}
    return {renamed.get(key, key): value for key, value in entry.items() if key not in _SAVER_KEYS}


def _canonical(content: object) -> bytes:
    return json.dumps(content, sort_keys=True).encode()


def _hub_config(model: ModelConfig) -> Iterator[bytes]:
    yield _canonical(_read_json(_hub_file(model, "config.json")))


def _end_tokens(model: ModelConfig) -> Iterator[bytes]:
    stored = {}
    with suppress(FileNotFoundError):
        stored = _read_json(_hub_file(model, "generation_config.json"))
    yield _canonical([stored.get(key) for key in _END_TOKEN_KEYS])


def _tokenizer(model: ModelConfig) -> Iterator[bytes]:
    with suppress(FileNotFoundError):  # some have no file, as that of ByT5
        path = _hub_file(model, *_TOKENIZER_FILES)
        yield _canonical(_read_json(path)) if path.suffix == ".json" else path.read_bytes()


def _chat_template(model: ModelConfig) -> Iterator[bytes]:
    """With the tokens that it may write, in whichever file it is kept."""
    stored = {}
    with suppress(FileNotFoundError):
        stored = _read_json(_hub_file(model, "tokenizer_config.json"))
    with suppress(FileNotFoundError):
        stored["chat_template"] = read_text(_hub_file(model, "chat_template.jinja"), _MOST_JSON_CHARACTERS)
    parts = (stored.get(key) for key in ("chat_template", "bos_token", "eos_token"))
    yield _canonical([part.get("content", part) if isinstance(part, dict) else part for part in parts])


def _remote_code(model: ModelConfig) -> Iterator[bytes]:
    classes = _read_json(_hub_file(model, "config.json")).get("auto_map", {})
    files = []
    for reference in filter(None, (classes.get(f"Auto{name}") for name in _REMOTE_CLASSES)):
        other_hub, _, path = reference.rpartition("--")
        home = replace(model, hub=other_hub, revision=None) if other_hub else model
        with suppress(FileNotFoundError):  # that of a head which this run has not fetched
            files.append(_hub_file(home, f"{path.partition('.')[0]}.py"))
    return _code(with_imports(files))


def _weights(model: ModelConfig) -> Iterator[bytes]:
    """Every tensor's name, type and shape, and samples of the values, however the files divide them."""
    first = _hub_file(model, *WEIGHT_FILES)
    parts = set(_read_json(first)["weight_map"].values()) if first.suffix == ".json" else {first.name}
    tensors = sorted(tensor for part in parts for tensor in _stored_tensors(_hub_file(model, part)))
    yield _canonical([label for label, *_ in tensors])
    sampled = tensors[:: -(-len(tensors) // _MOST_WEIGHT_READS)]
    reads, share = _MOST_WEIGHT_READS // len(sampled), _MOST_WEIGHT_BYTES // len(sampled)
    for _, path, start, size in sampled:
        count, length = (1, size) if size <= share else (reads, share // reads)
        with path.open("rb", buffering=0) as stream:
            for index in range(count):
                stream.seek(start + (size - length) * index // max(count - 1, 1))
                yield stream.read(length)


def _stored_tensors(path: Path) -> list[tuple[str, Path, int, int]]:
    """Each one's label, file, start and size. A file of another format than safetensors counts as one."""
    if path.suffix != ".safetensors":
        return [(f"{path.name} {path.stat().st_size}", path, 0, path.stat().st_size)]
    tensors = in_safetensors(path).items()
    return [
        (f"{name} {each.dtype} {list(each.shape)}", path, each.start, each.size) for name, each in tensors
    ]
