"""Renders a conversation by a tokenizer's chat template, and finds the assistant's answers in the text.

An answer is what the template writes for an assistant's turn after the generation prompt: its content, its
tool calls, and the end of the turn. That is where templates with `{% generation %}` put their markers.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

Message = dict[str, Any]
Span = tuple[int, int]  # of characters
_MARK = "DistbenchMarksThisPlace"  # letters alone, which no template trims or escapes
_GENERATION_MARKER = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")


class AnswerNotFound(Exception):
    pass


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def marks_answers(self, options: dict[str, Any]) -> bool:
        source = self.tokenizer.get_chat_template(None, options.get("tools"))
        return bool(_GENERATION_MARKER.search(source))

    def render(self, messages: list[Message], prompt: bool = False, **options: Any) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=prompt, **options
        )

    def answers(
        self, messages: list[Message], turns: list[int], text: str, options: dict[str, Any]
    ) -> Iterator[Span]:
        """Where each of those turns' answers lies in `text`, which is the whole conversation."""
        render: Callable[..., str] = partial(self.render, **options)
        for turn in turns:
            until = render(messages[: turn + 1]) if turn + 1 < len(messages) else text
            prompt = render(messages[:turn], prompt=True) if turn else None
            if prompt is not None and until.startswith(prompt) and text.startswith(until):
                yield len(prompt), len(until)
            else:  # the template writes a turn otherwise once more follow, as when it drops old reasoning
                start = self._start(messages, turn, text, render)
                yield start, self._end(messages, turn, text, start, until, render)

    def _start(self, messages: list[Message], turn: int, text: str, render: Callable[..., str]) -> int:
        """After the last message of another role, and as much of the generation prompt as follows."""
        before = next((i for i in reversed(range(turn)) if messages[i]["role"] != "assistant"), None)
        if before is None:
            return len(_around_mark(render(_marked(messages, turn, at_end=False)))[0])
        marked = _marked(messages, before, at_end=True)
        rest = _around_mark(render(marked))[1]
        header = _around_mark(render(marked[: before + 1], prompt=True))[1]
        if not text.endswith(rest):
            raise AnswerNotFound
        start = len(text) - len(rest)
        for piece in self._special.split(header):  # piece by piece, since "<think>" begins as "<b>" does
            if not text.startswith(piece, start):
                return start + shared_length(piece, text[start:]) * (not self._special.fullmatch(piece))
            start += len(piece)
        return start

    def _end(
        self,
        messages: list[Message],
        turn: int,
        text: str,
        start: int,
        until: str,
        render: Callable[..., str],
    ) -> int:
        """After the last token that ends a turn, before the next message that is not the assistant's."""
        after = next((i for i in range(turn, len(messages)) if messages[i]["role"] != "assistant"), None)
        if after is None:
            return len(text)
        limit = shared_length(text, render(_marked(messages, after, at_end=False)))
        *_, own_end, trailing = "", "", *self._special.split(until)
        for end in filter(None, ("" if trailing.strip() else own_end, self._end_of_turn)):
            if (found := text.rfind(end, start, limit)) >= 0:
                return limit - len(text[found + len(end) : limit].lstrip())
        raise AnswerNotFound

    @cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self.tokenizer.get_added_vocab()), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")

    @cached_property
    def _end_of_turn(self) -> str:
        """The first special token after an answer in the middle of a conversation."""
        turns = (("user", "a"), ("assistant", _MARK), ("user", "b"))
        rest = _around_mark(self.render([{"role": role, "content": said} for role, said in turns]))[1]
        found = self._special.search(rest)
        return found[0] if found else ""


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How long the start is that both have."""
    unequal = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(unequal, min(len(first), len(second)))


def _marked(messages: list[Message], index: int, at_end: bool) -> list[Message]:
    content = messages[index]["content"]
    marked = messages[index] | {"content": content + _MARK if at_end else _MARK + content}
    return [*messages[:index], marked, *messages[index + 1 :]]


def _around_mark(text: str) -> tuple[str, str]:
    before, found, after = text.partition(_MARK)
    if not found:
        raise AnswerNotFound
    return before, after
