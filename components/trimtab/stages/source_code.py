"""Finds the source files that a module runs, by following its imports without running them."""

import ast
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from trimtab.hashing import digest

_PACKAGE = Path(__file__).parents[1]
# These two import nearly everything. Fingerprints hold the settings that a stage reads instead.
_NOT_FOLLOWED = {"trimtab", "trimtab.settings"}


def hash_code(modules: Iterable[str]) -> str:
    """A hash of these modules and all of ours that they import, wherever they are installed."""
    pending, hashes = list(modules), dict[str, str]()
    while pending:
        module = pending.pop()
        if module not in hashes and (path := _find(module)):
            hashes[module], imports = _read(path)
            if module not in _NOT_FOLLOWED:
                pending += [*imports, module.rpartition(".")[0]]
    return digest(hashes)


def _find(module: str) -> Path | None:
    top, *rest = module.split(".")
    place = _PACKAGE.joinpath(*rest)
    candidates = (place / "__init__.py", place.with_suffix(".py")) if top == "trimtab" else ()
    return next(filter(Path.is_file, candidates), None)


@cache
def _read(path: Path) -> tuple[str, list[str]]:
    # A module's template, if it has one, shares its name.
    texts = [
        file.read_text(encoding="utf-8")
        for file in (path, path.with_suffix(".html"))
        if file.exists()
    ]
    imports: list[str] = []
    for node in ast.walk(ast.parse(texts[0])):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imports += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return digest(texts), imports
