"""How long one rank takes to read chats and to digest them, by the file's size and the number of ranks.

python benchmarks/data_start.py FOLDER   (it writes a file of 10 GB there, and removes it)
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from distbench.config.compose import load_config
from distbench.data.batches import find_batches
from distbench.workload.digests import find_digests

HUB = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULE = SimpleNamespace(config=SimpleNamespace(vocab_size=49152), named_modules=list)
CASES = ((2048, 1), (8192, 8), (8192, 512))  # the length, and the ranks


def measure(path: Path, length: int, ranks: int) -> str:
    config = load_config(
        ["model=hf", f"model.hub={HUB}", f"data={path}", "packing=pack", f"seq_len={length}"]
    )
    start = time.process_time()
    facts = find_batches(config, "causal_lm", MODULE, ranks).facts
    read = time.process_time()
    find_digests(config)
    return (
        f"{facts.examples:,} examples in {read - start:.1f} s, digests in {time.process_time() - read:.1f} s"
    )


def main(folder: str) -> None:
    lines = (Path(__file__).parents[1] / "examples" / "chat.jsonl").read_text(encoding="utf-8").splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    # Each answer is repeated, which gives examples of about 400 tokens.
    longer = [
        [m | {"content": m["content"] * (16 if m["role"] == "assistant" else 1)} for m in c] for c in chats
    ]
    block = "".join(json.dumps({"messages": chat}, ensure_ascii=False) + "\n" for chat in longer).encode()
    path = Path(folder) / "chats.jsonl"
    try:
        for size in (10**7, 10**10):
            with path.open("wb") as file:
                file.writelines([block] * (size // len(block)))
            measure(path, *CASES[0])  # the first call imports
            for length, ranks in CASES:
                print(f"{size / 1e9:g} GB, {ranks} x {length}: {measure(path, length, ranks)}", flush=True)
    finally:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    main(sys.argv[1])
