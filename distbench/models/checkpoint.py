"""The pretrained weights of a model of transformers, checked by their shapes and dtypes alone."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from distbench.common.console import say
from distbench.errors import BadInput, first_line, is_out_of_memory
from distbench.models.conversions import Source, find_sources
from distbench.models.repository import Folder
from distbench.models.stored import DTYPES, WEIGHT_FILES, StoredTensor, stored_tensors, weight_files
from distbench.models.weights import Contents, names_of_parameters

UNQUANTISED = "use model.pretrained=false or an unquantised copy"


class Checkpoint:
    def __init__(
        self, files: Folder, config: Any, construct: Callable[[], nn.Module], load: Callable[[], Any]
    ) -> None:
        """`load` is `from_pretrained`, and gives the model with a report."""
        self._files, self._construct, self._load = files, construct, load
        named = getattr(config, "transformers_weights", None)
        self._names = weight_files(files, [named] if named else WEIGHT_FILES)
        if not self._names and not files.holds_any("*.safetensors"):  # those of a distributed checkpoint
            raise BadInput(
                f"cannot load the weights of {files.name}: it has no {' or '.join(WEIGHT_FILES[::2])}"
            )
        self._contents: dict[bool, Contents | None] = {}  # by whether all files were here

    def is_here(self) -> bool:
        return all(map(self._files.cached, self._names))

    def fetch(self) -> None:
        """Downloads what the cache lacks."""
        lacking = [name for name in self._names if not self._files.cached(name)]
        if lacking and self._files.commit:
            self.contents()  # so that a refusal comes before the download
        for number, name in enumerate(lacking, 1):
            if self._files.has(name):
                say(f"downloading the weights of {self._files.name}: file {number} of {len(lacking)}")
            self._files.get(name)

    def contents(self) -> Contents | None:
        """Downloads no weights. None if only transformers can read them, or only once they are here."""
        here = self.is_here()
        if here not in self._contents:
            stored = stored_tensors(self._files, self._names)
            self._contents[here] = None if stored is None else self._match(stored, here)
        return self._contents[here]

    def load_whole(self) -> nn.Module:
        name = self._files.name
        try:
            model, report = self._load()
        except Exception as error:  # safetensors and torch raise their own types for a damaged file
            if is_out_of_memory(error):
                raise
            raise BadInput(f"cannot load the weights of {name}: {first_line(error)}") from error
        self._refuse_missing(sorted(report["missing_keys"]))
        return model

    def _match(self, stored: dict[str, StoredTensor], here: bool) -> Contents | None:
        name = self._files.name
        for key, tensor in stored.items():
            if tensor.dtype not in DTYPES:
                raise BadInput(f"{name} is quantised: it stores {key} as {tensor.dtype}; {UNQUANTISED}")
        with torch.device("meta"):
            model: Any = self._construct()
        try:
            sources = find_sources(model, stored)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise BadInput(f"the weights of {name} do not suit its config: {first_line(error)}") from error
        self._check(model, sources)
        untied, missing = [], []
        for names in names_of_parameters(model).values():
            if not (present := [each for each in names if each in sources]):
                missing.append(names[0])
                continue
            # Like transformers, trust the checkpoint over a config that ties what it stores apart.
            tied_to = getattr(model, "all_tied_weights_keys", {})
            lead = sources[min(present, key=tied_to.__contains__)]
            apart = [n for n in present if here and n in tied_to and not _same(sources[n], lead)]
            sources |= {each: lead for each in names if each not in apart}
            untied += apart
        optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
        needed = sorted(key for key in missing if not any(re.search(pattern, key) for pattern in optional))
        if needed and type(model).from_pretrained.__func__ is not _FROM_PRETRAINED:
            return None  # the model's own loader may know where they are
        self._refuse_missing(needed)
        return Contents(sources, untied, complete=not missing)

    def _check(self, model: nn.Module, sources: dict[str, Source]) -> None:
        name, own, parameters = self._files.name, model.state_dict(), dict(model.named_parameters())
        for key, source in sources.items():
            integers = [each.dtype for each in source.stored if not DTYPES[each.dtype].is_floating_point]
            if integers and key in parameters and source.dtype.is_floating_point:
                raise BadInput(f"{name} is quantised: it stores {key} as {integers[0]}; {UNQUANTISED}")
            if source.shape != tuple(own[key].shape):
                raise BadInput(
                    f"{name} stores {key} with the shape {source.shape}, and the model's is "
                    f"{tuple(own[key].shape)}; use model.pretrained=false to change a dimension"
                )

    def _refuse_missing(self, missing: Sequence[str]) -> None:
        if missing:
            raise BadInput(
                f"{self._files.name} has no weights for {missing[0]} ({len(missing)} tensors in all), "
                "so the model would not be pretrained; use model.pretrained=false"
            )


_FROM_PRETRAINED = transformers.PreTrainedModel.from_pretrained.__func__


def _same(first: Source, second: Source) -> bool:
    if first is second or first.stored == second.stored:
        return True
    pieces = first.pieces(0, first.shape[0]) if first.shape else [slice(None)]
    return all(torch.equal(first.read(rows), second.read(rows)) for rows in pieces)
