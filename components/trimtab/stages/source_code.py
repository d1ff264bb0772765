"""Finds the source files that a module runs, by following its imports without running them."""

import ast
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from trimtab.hashing import digest

_PACKAGE = Path(__file__).parents[1]
# It imports every part's settings. Fingerprints hold the values that a stage reads instead.
_NOT_FOLLOWED = {"trimtab.settings"}


def hash_code(modules: Iterable[str]) -> str:
    """A hash of these modules and all of ours that they import, wherever they are installed."""
    pending, hashes = list(modules), dict[str, str]()
    while pending:
        module = pending.pop()
        if module not in hashes and module not in _NOT_FOLLOWED and (found := _read(module)):
            hashes[module], imports = found
            pending += imports
    return digest(hashes)


@cache
def _read(module: str) -> tuple[str, list[str]] | None:
    top, *rest = module.split(".")
    path = _PACKAGE.joinpath(*rest).with_suffix(".py")
    if top != "trimtab" or not path.is_file():
        return None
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
