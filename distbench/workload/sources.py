"""Finds the user's own Python files behind a function, and reduces each to what it says.

Imports are read and never run, so one inside `forward` counts although it has not happened yet.
"""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

# Upgrades of these are what `compare` is for, so they are no part of a model, even in a source checkout.
_LIBRARIES = {
    *("distbench", "torch", "torchao", "torchaudio", "torchvision", "triton", "numpy"),
    *("transformers", "accelerate", "diffusers", "peft", "timm"),
}


def module_of(function_path: str) -> str:
    return function_path.replace(":", ".").rpartition(".")[0]


def files_behind(function_path: str) -> list[Path]:
    """The file of `package.module.function`, and the user's files that it imports, however indirectly."""
    module = module_of(function_path)
    package = module.partition(".")[0]
    return with_imports(_module_files(module, package), package)


def with_imports(files: Iterable[Path], package: str = "") -> list[Path]:
    """Of the installed packages, only `package` counts as the user's."""
    found: set[Path] = set()
    waiting = list(files)
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += _imported_files(file, package)
    return sorted(found)


def canonical_source(file: Path) -> str:
    """The same for any comments, docstrings, layout, encoding and version of Python."""
    tree = _parse(file)
    return repr(_plain(tree) if tree else file.read_bytes())


def _parse(file: Path) -> ast.Module | None:
    """None for a compiled extension, or for a file that only another Python can import."""
    try:
        return ast.parse(file.read_bytes()) if file.suffix == ".py" else None
    except (SyntaxError, ValueError):
        return None


def _plain(node: object) -> object:
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    # Empty fields are left out, since each version of Python adds some.
    parts = ((name, _plain(value)) for name, value in ast.iter_fields(node))
    return type(node).__name__, [(name, part) for name, part in parts if part not in (None, [])]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imported_files(file: Path, package: str) -> Iterator[Path]:
    tree = _parse(file)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, package)
        elif isinstance(node, ast.ImportFrom):
            # In `from a import b`, b may be a module too.
            for name in (".".join(filter(None, (node.module, alias.name))) for alias in node.names):
                if not node.level:
                    yield from _module_files(name, package)
                elif node.level <= len(file.parents):
                    yield from _files_below(file.parents[node.level - 1], name.split("."))


def _module_files(name: str, package: str) -> Iterator[Path]:
    top, *below = name.split(".")
    if top in _LIBRARIES or (top != package and top in sys.stdlib_module_names):
        return
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    own = [Path(spec.origin)] if spec.has_location and spec.origin else []
    if top == package or not any(_holds_installed_packages(place.parent) for place in folders or own):
        yield from own
        for folder in folders:
            yield from _files_below(folder, below)


@cache
def _holds_installed_packages(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def _files_below(folder: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from filter(Path.is_file, (folder / part / "__init__.py", folder / f"{part}.py"))
        folder /= part
