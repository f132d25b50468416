"""Finds the files of a checkpoint and the tensors in them, and reads any rows of a tensor alone."""

import json
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from distbench.common.textfile import read_text
from distbench.errors import BadInput, first_line
from distbench.models.repository import Folder, Snapshot

# transformers takes the first that exists.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# By safetensors' names. Its others are floats of 8 bits or fewer, which mean nothing without their scales.
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"BOOL": torch.bool, "C64": torch.complex64},
}
_MOST_JSON_CHARACTERS = 100_000_000
_HEADER_THREADS = 8


@dataclass(frozen=True)
class StoredTensor:
    dtype: str  # a key of DTYPES, unless it is quantised
    shape: tuple[int, ...]
    path: Path | None = None  # None while the file is only on the hub
    start: int = 0  # in bytes
    size: int = 0  # in bytes, and known for safetensors only
    strides: tuple[int, ...] | None = None  # None if it is contiguous

    def read(self, rows: slice) -> Tensor:
        """Reads those rows alone. The pages of a memory map would stay resident."""
        assert self.path
        whole = torch.empty(self.shape, dtype=DTYPES[self.dtype], device="meta")
        whole = whole.as_strided(self.shape, self.strides) if self.strides else whole
        part = whole[rows] if self.shape else whole
        last = sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
        span = torch.empty(last + 1 if part.numel() else 0, dtype=part.dtype, device="cpu")
        with self.path.open("rb") as stream:
            stream.seek(self.start + int(part.storage_offset()) * part.itemsize)
            if stream.readinto(span.view(torch.uint8).numpy().data) != span.nbytes:
                raise BadInput(f"{self.path} is damaged: it ends too early")
        return span.as_strided(part.shape, part.stride())


def weight_files(files: Folder, candidates: Sequence[str] = WEIGHT_FILES) -> list[str]:
    """The names of the files that hold the weights, of which it downloads none."""
    first = next(filter(files.cached, candidates), None) or next(filter(files.has, candidates), None)
    if first is None or not first.endswith(".json"):
        return [first] if first else []
    index = files.get(first)
    try:
        return sorted(set(json.loads(read_text(index, _MOST_JSON_CHARACTERS))["weight_map"].values()))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadInput(f"{index} is damaged: it holds no weight_map") from error


def stored_tensors(files: Folder, names: Sequence[str]) -> dict[str, StoredTensor] | None:
    """None if a .bin file cannot tell without being downloaded, or loaded whole."""

    def of(name: str) -> dict[str, StoredTensor] | None:
        if isinstance(files, Snapshot) and not files.cached(name):
            if not name.endswith(".safetensors"):
                return None
            return {
                key: StoredTensor(kind, tuple(shape)) for key, (kind, shape) in files.header(name).items()
            }
        path = files.get(name)
        return in_safetensors(path) if name.endswith(".safetensors") else _in_pickle(path)

    remote = isinstance(files, Snapshot) and not all(map(files.cached, names))
    first = [of(name) for name in names[:1]]  # alone, so that a hub in trouble is asked once
    with ThreadPoolExecutor(_HEADER_THREADS) as pool:
        parts = [*first, *(pool.map if remote else map)(of, names[1:])]
    if not parts or None in parts:
        return None
    return {key: tensor for part in filter(None, parts) for key, tensor in part.items()}


def in_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy"):  # it checks the header against the file
            pass
    except (SafetensorError, OSError) as error:
        raise BadInput(f"{path} is damaged: {first_line(error)}") from error
    # The library does not tell where a tensor's bytes lie. The header does, after its own length.
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    return {
        key: StoredTensor(entry["dtype"], tuple(entry["shape"]), path, 8 + length + start, end - start)
        for key, entry in header.items()
        for start, end in [entry["data_offsets"]]
    }


def _in_pickle(path: Path) -> dict[str, StoredTensor] | None:
    """Before torch 1.6 the file was no archive, and an archive that was packed again is compressed."""
    if not zipfile.is_zipfile(path):
        return None
    names = {dtype: name for name, dtype in DTYPES.items()}
    try:
        with zipfile.ZipFile(path) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                return None
        return {
            key: StoredTensor(
                names.get(tensor.dtype, str(tensor.dtype).removeprefix("torch.")),
                tuple(tensor.shape),
                path,
                _start_of(tensor),
                strides=tensor.stride(),
            )
            for key, tensor in torch.load(path, map_location="meta", weights_only=True).items()
            if isinstance(tensor, Tensor)
        }
    except Exception as error:  # pickle and torch raise their own types
        raise BadInput(f"cannot load the weights in {path}: {first_line(error)}") from error


def _start_of(tensor: Any) -> int:
    """torch notes where in the file each storage lies, when it loads to the meta device."""
    return tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.itemsize
