"""Hashes the user's source files, which it finds by following imports without running them."""

import ast
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from trimtab.errors import SettingsError
from trimtab.utils.hashing import digest
from trimtab.utils.plugins import allow_local_import

_SCRIPT = "<script>"


def is_trimtab(module: str) -> bool:
    """Says whether a module is Trimtab's own, whose source is never hashed."""
    return not module.endswith(".py") and module.partition(".")[0] in ("trimtab", "trimtab_flows")


def hash_reference(reference: str) -> str:
    """Hashes `file.py:Name` with the modules beside it, or `module:Name` with its package."""
    source = reference.rpartition(":")[0]
    modules = {module: file_hash for module, (_, file_hash) in _source_files(source).items()}
    if source.endswith(".py"):
        return digest([modules.pop(_SCRIPT), modules])
    return digest(modules if _package_root(source) else source)


def hash_each_file(reference: str) -> dict[str, str]:
    """Hashes each of the user's files behind a reference, by its path from the working directory.

    A reference to something that has no file is hashed as a whole, under its own name.
    """
    source = reference.rpartition(":")[0]
    if is_trimtab(source):
        return {}
    hashes = {
        str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path): file_hash
        for path, file_hash in _source_files(source).values()
    }
    return hashes or {reference: hash_reference(reference)}


def imported_modules(reference: str) -> set[str]:
    """Returns every name that the user's files behind a reference import."""
    files = _source_files(reference.rpartition(":")[0]).items()
    return {name for module, (path, _) in files for name in _read(path, module)[1]}


def _source_files(source: str) -> dict[str, tuple[Path, str]]:
    """Returns the path and hash of each module that a file or module runs, by module name."""
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        if not path.is_file():
            raise SettingsError(f"There is no file {source}.")
        own, imports = _read(path, "")
        return {_SCRIPT: (path, own)} | _follow(imports, path.parent, None)
    if (root := _package_root(source)) is None:
        return {}
    is_installed = root == Path(sysconfig.get_path("purelib"))
    return _follow([source], root, source.partition(".")[0] if is_installed else None)


def _package_root(module: str) -> Path | None:
    allow_local_import(module)
    with suppress(ImportError, ValueError):  # A notebook's `__main__` has no spec.
        spec = find_spec(module.partition(".")[0])
        if spec and (place := next(iter(spec.submodule_search_locations or ()), spec.origin)):
            return Path(place).parent
    return None


def _follow(modules: Iterable[str], root: Path, package: str | None) -> dict[str, tuple[Path, str]]:
    """Follows imports to the modules under `root`, or only to those in `package` if it is given."""
    pending, found = list(modules), dict[str, tuple[Path, str]]()
    while pending:
        module = pending.pop()
        is_wanted = (
            module and package in (None, module.partition(".")[0]) and not is_trimtab(module)
        )
        if is_wanted and module not in found and (path := _find(module, root)):
            file_hash, imports = _read(path, module)
            found[module] = path, file_hash
            pending += [*imports, module.rpartition(".")[0]]
    return found


def _find(module: str, root: Path) -> Path | None:
    place = root.joinpath(*module.split("."))
    return next(filter(Path.is_file, (place / "__init__.py", place.with_suffix(".py"))), None)


@cache
def _read(path: Path, module: str) -> tuple[str, list[str]]:
    """Cached for the life of the process, which goes on running the code that it first loaded."""
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    # A module's template, if it has one, shares its name.
    contents = [file.read_bytes() for file in (path, path.with_suffix(".html")) if file.exists()]
    try:
        imports = list(_imports(ast.parse(contents[0]), package))
    except (SyntaxError, ImportError):  # Importing the file will report the error.
        imports = []
    return digest([each.replace(b"\r\n", b"\n").decode("latin-1") for each in contents]), imports


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
