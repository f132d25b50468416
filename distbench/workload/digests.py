"""Digests of the files that a config only names: the data, a hub model's files and the user's code.

They tell other work under the same name. Only files go in, never what a library makes of them, so an
upgrade of torch, transformers or distbench changes none. Stored results hold them: to digest something
in another way, give it another name.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from distbench.common.textfile import read_text
from distbench.config.schema import Config
from distbench.data.corpus import read_pieces
from distbench.errors import BadInput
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
# In each list, transformers takes the first that exists.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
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
    if config.data != "synthetic":
        readers["data"] = partial(_text, Path(config.data).expanduser())
    if model.hub:
        readers["hub_config"] = partial(_hub_config, model.hub)
        if config.data != "synthetic":
            readers["tokenizer"] = partial(_tokenizer, model.hub)
        if config.task == "generate":
            readers["end_tokens"] = partial(_end_tokens, model.hub)
        if model.pretrained:
            readers["weights"] = partial(_weights, model.hub)
        if model.trust_remote_code:
            readers["model_source"] = partial(_remote_code, model.hub)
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


def _own_code(function: str) -> Iterator[bytes]:
    return _code(files_behind(function))


def _code(files: Iterable[Path]) -> Iterator[bytes]:
    # By name and not by path, since each checkout lies elsewhere.
    for entry in sorted((file.name, canonical_source(file)) for file in files):
        yield repr(entry).encode()


def _hub_file(hub: str, *names: str) -> Path:
    """The first of these that the folder, or the hub's local cache, holds."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(hub).expanduser()
    for name in names:
        found = folder / name if folder.is_dir() else try_to_load_from_cache(hub, name)
        if isinstance(found, str | Path) and Path(found).is_file():
            return Path(found)
    raise FileNotFoundError(names[0])


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(read_text(path, _MOST_JSON_CHARACTERS), object_hook=_without_saver)


def _without_saver(entry: dict[str, Any]) -> dict[str, Any]:
    renamed = {"torch_dtype": "dtype"}
    return {renamed.get(key, key): value for key, value in entry.items() if key not in _SAVER_KEYS}


def _canonical(content: object) -> bytes:
    return json.dumps(content, sort_keys=True).encode()


def _hub_config(hub: str) -> Iterator[bytes]:
    yield _canonical(_read_json(_hub_file(hub, "config.json")))


def _end_tokens(hub: str) -> Iterator[bytes]:
    stored = {}
    with suppress(FileNotFoundError):
        stored = _read_json(_hub_file(hub, "generation_config.json"))
    yield _canonical([stored.get(key) for key in _END_TOKEN_KEYS])


def _tokenizer(hub: str) -> Iterator[bytes]:
    with suppress(FileNotFoundError):  # some have no file, as that of ByT5
        path = _hub_file(hub, *_TOKENIZER_FILES)
        yield _canonical(_read_json(path)) if path.suffix == ".json" else path.read_bytes()


def _remote_code(hub: str) -> Iterator[bytes]:
    classes = _read_json(_hub_file(hub, "config.json")).get("auto_map", {})
    files = []
    for reference in filter(None, (classes.get(f"Auto{name}") for name in _REMOTE_CLASSES)):
        other_hub, _, path = reference.rpartition("--")
        with suppress(FileNotFoundError):  # that of a head which this run has not fetched
            files.append(_hub_file(other_hub or hub, f"{path.partition('.')[0]}.py"))
    return _code(with_imports(files))


@dataclass(frozen=True, order=True)
class _Stored:
    """Where one tensor lies. A file of another format than safetensors counts as one tensor."""

    label: str
    path: Path
    start: int
    size: int


def _weights(hub: str) -> Iterator[bytes]:
    """Every tensor's name, type and shape, and samples of the values, however the files divide them."""
    first = _hub_file(hub, *_WEIGHT_FILES)
    parts = set(_read_json(first)["weight_map"].values()) if first.suffix == ".json" else {first.name}
    tensors = sorted(tensor for part in parts for tensor in _stored_tensors(_hub_file(hub, part)))
    yield _canonical([tensor.label for tensor in tensors])
    sampled = tensors[:: -(-len(tensors) // _MOST_WEIGHT_READS)]
    reads, share = _MOST_WEIGHT_READS // len(sampled), _MOST_WEIGHT_BYTES // len(sampled)
    for tensor in sampled:
        count, length = (1, tensor.size) if tensor.size <= share else (reads, share // reads)
        with tensor.path.open("rb", buffering=0) as stream:
            for index in range(count):
                stream.seek(tensor.start + (tensor.size - length) * index // max(count - 1, 1))
                yield stream.read(length)


def _stored_tensors(path: Path) -> Iterator[_Stored]:
    if path.suffix != ".safetensors":
        yield _Stored(f"{path.name} {path.stat().st_size}", path, 0, path.stat().st_size)
        return
    # The library does not tell where a tensor's bytes lie. The header does, after its own length.
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, _MOST_JSON_CHARACTERS)))
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            yield _Stored(f"{name} {entry['dtype']} {entry['shape']}", path, 8 + length + start, end - start)
