"""Chat files, and a tokenizer with a template, for the tests of real data."""

import json

import transformers
from paths import CHECKOUT
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATS = CHECKOUT / "examples" / "chat.jsonl"
PLAIN_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def chat(*contents, **more):
    """A record in which the user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": said} for n, said in enumerate(contents)]
    return {"messages": turns, **more}


def write(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def make_tokenizer(template=PLAIN_TEMPLATE):
    """One token for each byte, and a few special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: n for n, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|stop|>", "<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|stop|>", chat_template=template
    )
