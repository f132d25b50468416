"""The name and the arguments of an operator, as a dispatch mode sees it."""

from typing import Any


def name_of(func: Any) -> str:
    return func.overloadpacket.__name__


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((entry.name for entry in func._schema.arguments), args, strict=False)) | kwargs
