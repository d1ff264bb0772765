"""Finds the source files that a module runs, by following its imports without running them."""

import ast
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from trimtab.errors import SettingsError
from trimtab.utils.hashing import digest

_OURS = Path(__file__).parents[2]

# These two import nearly everything. Fingerprints hold the settings that a stage reads instead.
_NOT_FOLLOWED = {"trimtab", "trimtab.settings"}


def hash_code(modules: Iterable[str]) -> str:
    """A hash of these modules and all of ours that they import, wherever they are installed."""
    return digest(_follow(modules, _OURS, "trimtab"))


def hash_reference(reference: str) -> str:
    """The same for `file.py:Name` with the modules beside it, or `module:Name` with its package."""
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        if not path.is_file():
            raise SettingsError(f"There is no file {source}.")
        own, imports = _read(path, "")
        return digest([own, _follow(imports, path.parent, None)])
    top = source.partition(".")[0]
    spec = find_spec(top)
    places = spec and [*(spec.submodule_search_locations or ()), spec.origin]
    if not places or not places[0]:
        return digest(source)
    root = Path(places[0]).parent
    is_shared = top == "trimtab" or root == Path(sysconfig.get_path("purelib"))
    return digest(_follow([source], root, top if is_shared else None))


def _follow(modules: Iterable[str], root: Path, package: str | None) -> dict[str, str]:
    pending, hashes = list(modules), dict[str, str]()
    while pending:
        module = pending.pop()
        is_inside = module and package in (None, module.partition(".")[0])
        if is_inside and module not in hashes and (path := _find(module, root)):
            parent = module.rpartition(".")[0]
            hashes[module], imports = _read(path, module if path.stem == "__init__" else parent)
            if module not in _NOT_FOLLOWED:
                pending += [*imports, parent]
    return hashes


def _find(module: str, root: Path) -> Path | None:
    place = root.joinpath(*module.split("."))
    return next(filter(Path.is_file, (place / "__init__.py", place.with_suffix(".py"))), None)


@cache
def _read(path: Path, package: str) -> tuple[str, list[str]]:
    # A module's template, if it has one, shares its name.
    contents = [file.read_bytes() for file in (path, path.with_suffix(".html")) if file.exists()]
    try:
        imports = list(_imports(ast.parse(contents[0]), package))
    except (SyntaxError, ImportError):  # It will say so itself, if it is ever imported.
        imports = []
    return digest([each.replace(b"\r\n", b"\n").decode("latin-1") for each in contents]), imports


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
