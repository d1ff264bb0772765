"""Loads the user's code that settings name, and reports its errors."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from trimtab.errors import SettingsError, TrimtabError
from trimtab.utils.callables import IN_MEMORY, find_callable
from trimtab.utils.hashing import digest
from trimtab.utils.settings import suggest

_LIBRARIES = (str(Path(__file__).parents[1]), "<", *map(sysconfig.get_path, ("stdlib", "purelib")))


def load(reference: str) -> Any:
    """Returns the object for `file.py:Name`, `package.module:Name` or a callable's reference."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise SettingsError(f"'{reference}' should be file.py:Name or package.module:Name.")
    if source == IN_MEMORY:
        return find_callable(reference)
    module = load_module(source)
    if not hasattr(module, name):
        public = [each for each in vars(module) if not each.startswith("_")]
        raise SettingsError(f"{source} has no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


def load_module(source: str) -> ModuleType:
    with wrap_errors(f"Cannot load {source}"):
        if source.endswith(".py"):
            return _run_file(Path(source))
        allow_local_import(source)
        return import_module(source)


def allow_local_import(module: str) -> None:
    """Lets a module be found in the working directory, if it lies there and is not installed."""
    top = Path(module.partition(".")[0]).absolute()
    if (top.is_dir() or Path(f"{top}.py").is_file()) and str(top.parent) not in sys.path:
        sys.path.append(str(top.parent))


def _run_file(given: Path) -> ModuleType:
    path = given.expanduser().resolve()
    name = f"{path.stem}_{digest(str(path))}"
    if name not in sys.modules:
        if not path.is_file():
            raise SettingsError(f"There is no file {given}.")
        sys.path.append(str(path.parent))  # It may import the modules beside it.
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, ImportError) and "no known parent package" in str(error):
                dotted = ".".join(given.with_suffix("").parts)
                raise SettingsError(
                    f"{given} has relative imports, so name it as a module: {dotted}."
                ) from error
            raise
    return sys.modules[name]


def describe(error: BaseException) -> str:
    """Describes an error in one line, with its place if the user's code raised it."""
    if isinstance(error, TrimtabError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


@contextmanager
def wrap_errors(what: str) -> Iterator[None]:
    """Turns an error of the user's code into a SettingsError whose message starts with `what`."""
    try:
        yield
    except TrimtabError:
        raise
    except (Exception, SystemExit) as error:
        raise SettingsError(f"{what}: {describe(error)}") from error
