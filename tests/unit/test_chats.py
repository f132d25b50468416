"""All the assistant's answers are labelled, and nothing else is."""

from itertools import groupby
from unittest import mock

import pytest
from chat_files import PLAIN_TEMPLATE, chat, make_tokenizer

from distbench.data.chats import Encoder, HubEncoder
from distbench.errors import BadInput

HEADER = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TWO_TURNS = chat("Hi", "<b>Yes", "Say Yes ", "Yes é")
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}


def answers(record, template=PLAIN_TEMPLATE, form="messages"):
    tokenizer = make_tokenizer(template)
    example = HubEncoder(64, tokenizer, "tiny").encode(record, "a.jsonl line 7", form)
    runs = groupby(zip(example.labelled, example.tokens, strict=True), key=lambda pair: pair[0])
    return [tokenizer.decode([token for _, token in run]) for labelled, run in runs if labelled]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN_TEMPLATE, ["<b>Yes<|end|>\n", "Yes é<|end|>\n"]),
        (  # the template's own markers decide
            "{% for m in messages %}<|start|>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
            "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}",
            ["<b>Yes", "Yes é"],
        ),
        (  # another name for the role, and trimmed content
            "{% for m in messages %}<|start|>{{ m.role | replace('assistant', 'model') }}\n"
            "{{ m.content | trim }}<|end|>\n{% endfor %}" + HEADER.replace("assistant", "model"),
            ["<b>Yes<|end|>\n", "Yes é<|end|>\n"],
        ),
        (  # only the last turn has room for reasoning
            "{% for m in messages %}<|start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}"
            "<think></think>{% endif %}{{ m.content }}<|end|>\n{% endfor %}" + HEADER,
            ["<b>Yes<|end|>\n", "<think></think>Yes é<|end|>\n"],
        ),
        (  # the generation prompt opens reasoning that no turn has, and the last turn ends otherwise
            "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
            "{{ '<|stop|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
            + HEADER.replace("\n", "\n<think>"),
            ["<b>Yes<|end|>", "Yes é<|stop|>"],
        ),
        (  # instructions move to the last question
            "{% for m in messages %}{% if m.role == 'user' %}<|start|>{% if loop.revindex < 3 %}Be brief. "
            "{% endif %}{{ m.content }}<|end|>{% else %}{{ m.content }}<|stop|>{% endif %}{% endfor %}",
            ["<b>Yes<|stop|>", "Yes é<|stop|>"],
        ),
    ],
    ids=range(6),
)
def test_the_answers_under_each_sort_of_template(template, expected):
    assert answers(TWO_TURNS, template) == expected


def test_a_tokenizer_without_offsets_labels_the_same():
    with mock.patch.object(type(make_tokenizer()), "is_fast", False):
        assert answers(TWO_TURNS) == ["<b>Yes<|end|>\n", "Yes é<|end|>\n"]


def test_system_turns_tools_parts_and_other_words_for_the_assistant():
    messages = [
        {"role": "system", "content": "Be kind"},
        {"role": "user", "content": [{"type": "text", "text": "Add"}], "tool_calls": None},
        CALL,
        {"role": "tool", "content": "4"},
        {"role": "model", "content": [{"type": "text", "text": "It is "}, {"type": "text", "text": "4"}]},
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "No", "weight": 0},
    ]
    assert answers({"messages": messages}) == ['[{"name": "f"}]<|end|>\n', "It is 4<|end|>\n"]


@pytest.mark.parametrize("tools", [[{"name": "f"}], '[{"name": "f"}]'])
def test_tools_and_options_reach_the_template(tools):
    template = PLAIN_TEMPLATE.replace("<|end|>", "{{ tools[0].name }}{{ mood }}<|end|>")
    record = chat("a", "b", tools=tools, chat_template_kwargs={"mood": "!"})
    assert answers(record, template) == ["bf!<|end|>\n"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "2 + 2 =", "completion": " 4"}, " 4<|stop|>"),
        ({"prompt": "2 + 2 =", "completion": " 4<|stop|>"}, " 4<|stop|>"),
        ({"prompt": chat("a", "b", "c")["messages"], "completion": "d"}, "d<|end|>\n"),
        ({"prompt": "c", "completion": [{"role": "assistant", "content": "d"}]}, "d<|end|>\n"),
    ],
)
def test_only_the_completion_is_labelled(record, expected):
    assert answers(record, form="prompt_completion") == [expected]


def test_without_a_tokenizer_a_turn_is_a_line_of_bytes():
    example = Encoder(64).encode(chat("Hi", "é"), "", "messages")
    assert bytes(example.tokens.tolist()).decode() == "user: Hi\nassistant: é\n"
    assert bytes(example.tokens[example.labelled].tolist()).decode() == "é\n"


def test_strings_need_no_template_and_messages_do():
    assert answers({"prompt": "a", "completion": "b"}, None, "prompt_completion") == ["b<|stop|>"]
    with pytest.raises(BadInput, match="the tokenizer of tiny has no chat template; use an instruction"):
        answers(TWO_TURNS, None)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "id": 1}, 'neither "messages" nor "prompt" and "completion", only: prompt, id'),
        ({"messages": "Hi"}, '"messages" is not a list'),
        ({"messages": [{"from": "human"}]}, 'message 1 of "messages" is not an object with "role"'),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "has the role 'Assistant'"),
        ({"messages": [{"role": "user"}]}, 'has no "content"'),
        (chat("a", 5), "message 2 .* neither a string nor a list"),
        (chat([{"type": "image"}], "b"), "a part that is not text"),
        (chat("a", "b", tools="{"), '"tools" is a string that is not JSON'),
        (chat("a", "b", chat_template_kwargs={"chat_template": "x"}), "cannot set chat_template"),
        (chat("refuse", "b"), "the chat template of tiny refuses it: not that"),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, message):
    guard = "{% if messages[0].content == 'refuse' %}{{ raise_exception('not that') }}{% endif %}"
    with pytest.raises(BadInput, match=f"a.jsonl line 7.*{message}"):
        answers(record, guard + PLAIN_TEMPLATE)
