"""Turns one record into tokens, and says which of them are labelled."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from distbench.data.corpus import MARGIN_TOKENS
from distbench.data.records import Format, Record, text_of, whole_characters
from distbench.data.templates import AnswerNotFound, Message, Span, Template, shared_length
from distbench.errors import BadInput, first_line

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
_MOST_CHARACTERS_A_TOKEN = 64  # so that a huge record is tokenised only as far as a row can hold it


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    labelled: np.ndarray  # for each token, whether the loss predicts it

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> "Example":
        return Example(self.tokens[part], self.labelled[part])


class Encoder:
    """For a model without a tokenizer: each UTF-8 byte is a token, and a turn is a line `ROLE: CONTENT`."""

    end = "\n"
    pad_token = 0

    def __init__(self, length: int) -> None:
        self.most_characters = _MOST_CHARACTERS_A_TOKEN * (length + MARGIN_TOKENS)

    def encode(self, record: Record, where: str, form: Format) -> Example:
        if form == "text":
            text = text_of(record, where)
            return self._completion("", text) if text.strip() else self._completion("", "")[:0]
        first = 0
        if record.get("messages") is not None:
            messages = _messages(record, "messages", "user", where)
        elif record.get("prompt") is None or record.get("completion") is None:
            fields = ", ".join(key for key, value in record.items() if value is not None)[:200]
            raise BadInput(f'{where} has neither "messages" nor "prompt" and "completion", only: {fields}')
        elif isinstance(record["prompt"], str) and isinstance(record["completion"], str):
            return self._completion(*map(whole_characters, (record["prompt"], record["completion"])))
        else:
            messages = _messages(record, "prompt", "user", where)
            first = len(messages)
            messages += _messages(record, "completion", "assistant", where)
        turns = [
            index
            for index, message in enumerate(messages)
            if index >= first and message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not turns:
            return self._completion("", "")[:0]
        return self._chat(messages, turns, _template_options(record, where), where)

    def _completion(self, prompt: str, completion: str) -> Example:
        whole = prompt + completion + ("" if completion.endswith(self.end) else self.end)
        tokens = self._tokens(whole[: self.most_characters])
        # A token that spans both belongs to the completion.
        asked = shared_length(self._tokens(prompt[: self.most_characters]), tokens) if prompt else 0
        return Example(np.array(tokens, dtype=np.int64), np.arange(len(tokens)) >= asked)

    def _tokens(self, text: str) -> list[int]:
        return list(text.encode())

    def _chat(self, messages: list[Message], turns: list[int], options: Record, where: str) -> Example:
        parts = [(f"tools: {json.dumps(options['tools'])}\n", False)] if "tools" in options else []
        for index, message in enumerate(messages):
            calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else ""
            parts += [(f"{message['role']}: ", False), (f"{message['content']}{calls}\n", index in turns)]
        encoded = [text.encode(errors="replace") for text, _ in parts]
        labelled = np.repeat([answers for _, answers in parts], [len(part) for part in encoded])
        whole = Example(np.frombuffer(b"".join(encoded), np.uint8), labelled)[: self.most_characters]
        return Example(whole.tokens.astype(np.int64), whole.labelled)


class HubEncoder(Encoder):
    """With a tokenizer of transformers, and its chat template."""

    def __init__(self, length: int, tokenizer: Any, name: str) -> None:
        super().__init__(length)
        self.tokenizer, self.name, self.template = tokenizer, name, Template(tokenizer)
        self.end = tokenizer.eos_token or ""
        self.pad_token = tokenizer.pad_token_id or 0

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer(text)["input_ids"]

    def _chat(self, messages: list[Message], turns: list[int], options: Record, where: str) -> Example:
        if not self.tokenizer.chat_template:
            raise BadInput(
                f"{where} holds messages, but the tokenizer of {self.name} has no chat template; "
                'use an instruction-tuned model, or records whose "prompt" and "completion" are strings'
            )
        try:
            text = self.template.render(messages, **options)
            every_turn = len(turns) == sum(message["role"] == "assistant" for message in messages)
            if every_turn and len(text) <= self.most_characters and self._takes_markers(options):
                marked = self.tokenizer.apply_chat_template(
                    messages, return_dict=True, return_assistant_tokens_mask=True, **options
                )
                return Example(np.array(marked["input_ids"]), np.array(marked["assistant_masks"], dtype=bool))
            spans = self.template.answers(messages, turns, text, options)
            shown = takewhile(lambda span: span[0] < self.most_characters, spans)
            return self._label(whole_characters(text[: self.most_characters]), shown)
        except AnswerNotFound:
            raise BadInput(
                f"{where}: the answers cannot be found in what the chat template of {self.name} writes; "
                "put {% generation %} and {% endgeneration %} around them in a copy of the template"
            ) from None
        except Exception as error:  # a template may raise anything
            raise BadInput(
                f"{where}: the chat template of {self.name} refuses it: {first_line(error)}"
            ) from error

    def _takes_markers(self, options: Record) -> bool:
        return self.tokenizer.is_fast and self.template.marks_answers(options)

    def _label(self, text: str, spans: Iterable[Span]) -> Example:
        """Labels each token that has a character in one of the spans."""
        fast = self.tokenizer.is_fast
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=fast)
        tokens = encoded["input_ids"]
        labelled = np.zeros(len(tokens), dtype=bool)
        offsets = np.array(encoded["offset_mapping"] if fast else ()).reshape(-1, 2)
        for start, end in spans:
            if fast:
                labelled |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
            else:
                heads = self.tokenizer([text[:start], text[:end]], add_special_tokens=False)["input_ids"]
                labelled[slice(*(shared_length(head, tokens) for head in heads))] = True
        return Example(np.array(tokens, dtype=np.int64), labelled)


def _messages(record: Record, key: str, role: str, where: str) -> list[Message]:
    """A prompt or a completion that is a string is one message of that `role`."""
    value = record[key]
    if isinstance(value, str) and key != "messages":
        value = [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise BadInput(f'{where}: "{key}" is not a list of messages')
    return [_message(each, f'{where}: message {n} of "{key}"') for n, each in enumerate(value, start=1)]


def _message(message: Any, which: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadInput(f'{which} is not an object with "role" and "content"')
    role = "assistant" if message["role"] == "model" else message["role"]  # Gemma's word for it
    if role not in _ROLES:
        raise BadInput(f"{which} has the role {role!r:.40}, which is none of {', '.join(_ROLES)} and model")
    # A table that is saved as JSON gives each message every field, with null for those that it lacks.
    present = {key: value for key, value in message.items() if value is not None}
    if not present.get("tool_calls"):
        present.pop("tool_calls", None)
        if "content" not in present:
            raise BadInput(f'{which} has no "content"')
    return present | {"role": role, "content": whole_characters(_content(present.get("content", ""), which))}


def _content(content: Any, which: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadInput(f'{which}: "content" is neither a string nor a list of parts')
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise BadInput(f"{which} has a part that is not text, and only text is read from a data file")
    return "".join(map(str, texts))


def _template_options(record: Record, where: str) -> Record:
    options, tools = record.get("chat_template_kwargs") or {}, record.get("tools")
    if isinstance(tools, str) and tools:  # tables store them so, since each tool has other fields
        try:
            tools = json.loads(tools)
        except (ValueError, RecursionError):
            raise BadInput(f'{where}: "tools" is a string that is not JSON') from None
    if not isinstance(options, dict) or not isinstance(tools or [], list):
        raise BadInput(f'{where}: "tools" must be a list, and "chat_template_kwargs" an object')
    if reserved := options.keys() & {"chat_template", "tokenize", "add_generation_prompt"}:
        raise BadInput(f'{where}: "chat_template_kwargs" cannot set {min(reserved)}')
    return options | ({"tools": tools} if tools else {})
