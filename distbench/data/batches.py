"""Makes the batches of a run. A batch depends only on the seed, its index and the dp_rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distbench.config.schema import TEXT_KINDS, Config
from distbench.data.chats import Encoder, HubEncoder
from distbench.data.corpus import MAX_TOKENS, corpus_notes, read_tokens
from distbench.data.draws import IGNORED_LABEL as IGNORED_LABEL
from distbench.data.draws import Batch as Batch
from distbench.data.draws import Draw, Kind, text_config
from distbench.data.examples import EXAMPLE_IDS, Examples, read_examples
from distbench.data.kinds import find_kind
from distbench.data.packing import CHATS, data_path, resolve_packing
from distbench.data.records import Format
from distbench.errors import BadInput
from distbench.models.blueprint import import_function
from distbench.models.weights import mix_seed
from distbench.results.record import DataFacts

_UNTIMED_STEPS = 8  # an allowance for each arm's compiling, probes and profile
_FIRST_ORDINARY_TOKEN = 4  # padding and other special tokens lie below, and some models mask them


@dataclass(frozen=True)
class Labelling:
    """Which of a batch's labels its loss averages over."""

    shifted: bool = False  # the loss predicts the next token, so it never reads the first label of a row
    ignored: int = IGNORED_LABEL  # as is every negative label

    @property
    def stand_in(self) -> int:
        """A label that counts."""
        return int(self.ignored == 0)

    def counts(self, labels: Tensor) -> Tensor:
        return (labels >= 0) & (labels != self.ignored)

    def count(self, batch: Batch) -> Tensor:
        return self.counts(batch["labels"][..., int(self.shifted) :]).sum()


@dataclass
class Batches:
    seed: int
    rows: int  # and the length, unless others are asked for
    length: int
    kind: str | None
    model: Any
    dp_size: int
    maker: Kind | None = None  # unless they are custom
    custom: Callable[..., Any] | None = None
    corpus: np.ndarray | None = None
    examples: Examples | None = None  # in place of a corpus
    facts: DataFacts | None = None  # of a data file
    mask_token: int = _FIRST_ORDINARY_TOKEN - 1
    notes: list[str] = field(default_factory=list)

    @property
    def ragged(self) -> bool:
        """Whether the rows hold padding, so that steps of one shape differ in their real tokens."""
        return self.examples is not None and self.examples.packing != "stream"

    @property
    def token_unit(self) -> str:
        if self.ragged:
            return "input token that is not padding"
        return self.maker.token_unit if self.maker else "position that is not padding"

    @property
    def vocabulary(self) -> int | None:
        """The logits of each token, if the batches are distbench's own and their rows are independent."""
        predicts_tokens = not self.custom and self.kind in (*TEXT_KINDS, "speech_seq2seq")
        return text_config(self.model).vocab_size if predicts_tokens else None

    def make(self, index: int, dp_rank: int, rows: int | None = None, length: int | None = None) -> Batch:
        """The batch of micro-step `index` for that data-parallel rank, on the CPU."""
        rows, length = rows or self.rows, length or self.length
        if self.examples:
            return self.examples.batch(index, dp_rank, rows, length)
        generator = torch.Generator().manual_seed(mix_seed(self.seed, index, dp_rank))
        if self.custom:
            return self.custom(rows, length, generator)

        def tokens(count: int) -> Tensor:
            if self.corpus is None:
                vocabulary = text_config(self.model).vocab_size
                low = min(_FIRST_ORDINARY_TOKEN, vocabulary - 1)
                return torch.randint(low, vocabulary, (rows, count), generator=generator)
            start = (index * self.dp_size + dp_rank) * rows * count
            window = self.corpus.take(range(start, start + rows * count), mode="wrap")
            return torch.tensor(window).view(rows, count)

        assert self.maker
        return self.maker.make(Draw(self.model, rows, length, generator, tokens, self.mask_token))

    def probe(self, length: int) -> Batch:
        """One row that the model takes as its library builds it, with no padding or packing."""
        return replace(self, examples=None).make(0, 0, 1, length)

    def tokens_read(self, config: Config) -> int:
        """How much of a text one step of all ranks takes."""
        row = config.seq_len * (2 if self.kind == "seq2seq_lm" else 1)
        return row * config.rows * config.grad_accum * self.dp_size

    def count_tokens(self, batch: Batch, length: int) -> int | None:
        """None if a custom batch has no dimension of that length, so that nothing can be called a token."""
        if EXAMPLE_IDS in batch and self.ragged:
            return int(batch[EXAMPLE_IDS].count_nonzero())
        if self.maker:
            return self.rows * self.maker.row_tokens(length)
        mask = batch.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2:
            return int(mask.count_nonzero())
        if isinstance(batch.get("input_ids"), Tensor):
            return batch["input_ids"].numel()
        shapes = [value.shape for value in batch.values() if isinstance(value, Tensor)]
        fits = any(shape[:2] in ((self.rows, length), (length, self.rows)) for shape in shapes)
        return self.rows * length if fits else None


def find_batches(
    config: Config, kind: str | None, module: nn.Module, dp_size: int, dp_rank: int = 0, planned: bool = False
) -> Batches:
    """Checks the length and the data file against the model. A plan reads only one step's examples."""
    model = getattr(module, "config", None)
    batches = Batches(config.seed, config.rows, config.seq_len, kind, model, dp_size)
    if path := config.model.batch:
        batches.custom = partial(_as_batch, path, import_function("model.batch", path))
        try:  # refuses what is no dict, without the memory of a whole batch
            batches.make(0, 0, min(config.rows, 2))
        except Exception:  # the function may take only the run's own number of rows
            batches.make(0, 0)
        return batches
    if batches.model is None:
        raise BadInput("model.kind needs a module with a .config that has vocab_size; or set model.batch")
    batches.maker = find_kind(config, str(kind), module)
    batches.notes += batches.maker.notes
    if config.data != "synthetic":
        if kind not in TEXT_KINDS:
            raise BadInput(f"a {kind} model does not read text, so data must be synthetic")
        _load_file(batches, config, dp_rank, planned)
    return batches


def _as_batch(path: str, make: Callable[..., Any], *arguments: Any) -> Batch:
    if not isinstance(batch := make(*arguments), Mapping):
        raise BadInput(f"{path} returned a {type(batch).__name__}, not a dict")
    return dict(batch)


def _load_file(batches: Batches, config: Config, dp_rank: int, planned: bool) -> None:
    form, packing, notes = resolve_packing(config)
    assert form
    as_examples = form in CHATS or packing != "stream"
    if as_examples and batches.kind != "causal_lm":
        what = "chats and completions are" if form in CHATS else f"packing={packing} is"
        raise BadInput(
            f"{what} for causal language models, and this is a {batches.kind}; it reads a stream of text"
        )
    tokenizer = None
    if config.model.hub:
        from distbench.models.hub import load_tokenizer  # transformers takes seconds to import

        tokenizer = load_tokenizer(config.model)
    else:
        longer = ", and examples are several times as long as a tokenizer would make them" * as_examples
        notes.append(f"the model has no tokenizer, so each UTF-8 byte of the text is one token{longer}")
    batches.notes += [*notes, *corpus_notes(data_path(config))]
    if as_examples:
        # The timed steps begin again with the first example.
        steps = 1 if planned else max(config.steps, len(config.arms) * (config.warmup + _UNTIMED_STEPS))
        _load_examples(batches, config, tokenizer, form, packing, dp_rank, steps)
    else:
        _load_corpus(batches, config, tokenizer)
        batches.facts = DataFacts(form, packing, padding_share=0.0)


def _load_examples(
    batches: Batches, config: Config, tokenizer: Any, form: Format, packing: str, dp_rank: int, steps: int
) -> None:
    longest = MAX_TOKENS if packing == "stream" else config.seq_len
    encoder = Encoder(longest) if tokenizer is None else HubEncoder(longest, tokenizer, str(config.model.hub))
    vocabulary = text_config(batches.model).vocab_size
    examples = Examples(form, packing, encoder.pad_token if encoder.pad_token < vocabulary else 0)
    batches.notes += read_examples(
        data_path(config), examples, encoder, config, steps, (dp_rank, batches.dp_size)
    )
    _check_vocabulary(batches, config, max(example.tokens.max() for example in examples.kept))
    if packing == "stream":
        batches.notes.append(
            "packing=stream cuts examples at the end of each row, and lets them see one another"
        )
    batches.examples, batches.facts = examples, examples.facts(config.seq_len)


def _load_corpus(batches: Batches, config: Config, tokenizer: Any) -> None:
    if tokenizer is not None and tokenizer.mask_token_id is not None:
        batches.mask_token = tokenizer.mask_token_id

    def encode(text: str) -> list[int]:
        return (
            list(text.encode())
            if tokenizer is None
            else tokenizer(text, add_special_tokens=False)["input_ids"]
        )

    a_step = batches.tokens_read(config)
    wanted = a_step * (config.steps + len(config.arms) * (config.warmup + _UNTIMED_STEPS))
    corpus = read_tokens(data_path(config), encode, min(wanted, MAX_TOKENS))
    if len(corpus) < min(a_step, MAX_TOKENS):
        raise BadInput(
            f"{config.data} is too short: it has {len(corpus):,} tokens and one step needs {a_step:,}; "
            "lower batch_size or seq_len, or use a longer file"
        )
    _check_vocabulary(batches, config, corpus.max())
    if len(corpus) < wanted:
        batches.notes.append(f"the text starts again if a run uses up its {len(corpus):,} tokens")
    batches.corpus = corpus


def _check_vocabulary(batches: Batches, config: Config, highest: int) -> None:
    if highest >= (vocabulary := text_config(batches.model).vocab_size):
        raise BadInput(f"{config.data} has token {highest}, beyond the vocabulary of {vocabulary}")
