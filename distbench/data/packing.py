"""What `packing` means for each sort of data, and which values cannot work."""

from pathlib import Path

from distbench.config.schema import FOREIGN, Config
from distbench.data.records import Format, find_format
from distbench.errors import BadInput

CHATS = ("messages", "prompt_completion")


def data_path(config: Config) -> Path:
    return Path(config.data).expanduser()


def resolve_packing(config: Config) -> tuple[Format | None, str, list[str]]:
    """Returns the file's format (None for synthetic data), `stream`, `pad` or `pack`, and notes."""
    form, notes = (None, list[str]()) if config.data == "synthetic" else find_format(data_path(config))
    packing = config.packing if config.packing != "auto" else "pad" if form in CHATS else "stream"
    if packing != "stream" and form in (None, "plain"):
        raise BadInput(
            f"packing={packing} needs examples, and {'synthetic data' if form is None else 'plain text'} has "
            "none; use data=FILE.jsonl, or drop packing"
        )
    if packing == "pack" and config.generates:
        raise BadInput("task=generate continues one prompt a row, so it cannot pack; use packing=pad")
    if packing == "pack" and config.compile.name in FOREIGN:
        raise BadInput(f"compile={config.compile.name} has no kernel for packed examples; use packing=pad")
    return form, packing, notes
