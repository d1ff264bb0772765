"""Lets settings hold a Python function or class where they take `file.py:name`.

Settings must stay plain data, so a callable is replaced by a reference to it. One that can be
imported gets `module:name`. Any other, such as a lambda or a class in a notebook, is kept here
under a name with a hash of its code, so that editing it reruns the stages that use it.
"""

import dis
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Annotated, Any

from pydantic import BeforeValidator

from trimtab.errors import SettingsError
from trimtab.utils.hashing import digest, digest_path

IN_MEMORY = "<memory>"
_CALLABLES: dict[str, Any] = {}
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    CodeType: ("co_code", "co_consts", "co_names"),  # Without line numbers, so comments are free.
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    cached_property: ("func",),
    re.Pattern: ("pattern", "flags"),
}
_INSTALLED = (Path(__file__).parents[1], Path(sys.prefix), Path(sys.base_prefix))


def to_reference(value: Any) -> Any:
    """Returns the reference for a callable, and any other value as it is."""
    if not callable(value):
        return value
    name = getattr(value, "__qualname__", type(value).__name__)
    module = sys.modules.get(getattr(value, "__module__", ""))
    if module and _is_importable(module) and getattr(module, name, None) is value:
        return f"{module.__name__}:{name}"
    reference = f"{IN_MEMORY}:{name.rpartition('.')[2]}-{digest(_describe(value, ()))[:8]}"
    _CALLABLES[reference] = value
    return reference


Reference = Annotated[str, BeforeValidator(to_reference)]
"""A setting that takes a name or a callable."""


def find_callable(reference: str) -> Any:
    """Returns the callable that `to_reference` kept under this reference."""
    if reference not in _CALLABLES:
        raise SettingsError(
            f"{reference} was defined in the script or notebook that trained with it, and is not "
            "known in this process. Pass it again, or put it in a file and name it as file.py:Name."
        )
    return _CALLABLES[reference]


def dumps(value: object) -> bytes:
    """Pickles a value for another process, together with the callables that it refers to."""
    pickled, needed = pickle.dumps(value), {}
    for reference, function in _CALLABLES.items():
        if reference.encode() in pickled:
            needed[reference] = _pickle_by_value(reference, function)
    return pickle.dumps((needed, pickled))


def loads(data: bytes) -> Any:
    """Unpickles what `dumps` wrote, and registers its callables in this process."""
    needed, pickled = pickle.loads(data)
    _CALLABLES.update({reference: pickle.loads(each) for reference, each in needed.items()})
    return pickle.loads(pickled)


def _pickle_by_value(reference: str, function: Any) -> bytes:
    import cloudpickle

    module = sys.modules.get(getattr(function, "__module__", ""))
    if module and not _is_importable(module):
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:  # Any object that it uses may refuse in a way of its own.
        raise SettingsError(
            f"{reference} cannot be sent to the environment workers: {error}. Create such objects "
            "inside it, or set workers.enabled to false."
        ) from error


def _is_importable(module: ModuleType) -> bool:
    """Says whether a new process with this `sys.path` would find the module under its name."""
    top = module.__name__.partition(".")[0]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in sys.meta_path)


def _describe(value: Any, parents: tuple[int, ...]) -> Any:
    """Returns JSON that changes when the code, or a constant or helper that it uses, changes."""
    if id(value) in parents:
        return "recursive"
    if value is None or isinstance(value, int | float | str | bytes | Path):
        return repr(value)
    parts = [_describe(part, (*parents, id(value))) for part in _parts_of(value)]
    return sorted(map(digest, parts)) if isinstance(value, set | frozenset) else parts


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, ModuleType):
        return value.__name__, _hash_of_users_module(value)
    if isinstance(value, FunctionType | type):
        return _parts_of_definition(value)
    if names := _ATTRIBUTES.get(type(value)):
        return [getattr(value, name) for name in names]
    if hasattr(value, "tolist"):
        return [value.tolist()]
    # A library's object, such as a client, may hold ids that differ in every process.
    return type(value), _is_local(type(value)) and getattr(value, "__dict__", None)


def _parts_of_definition(value: FunctionType | type) -> tuple[Any, ...]:
    if not _is_local(value):
        return value.__qualname__, sys.modules.get(value.__module__)
    if isinstance(value, type):
        members = {
            name: member
            for name, member in vars(value).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return value.__bases__, members
    cells = []
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            cells.append(cell.cell_contents)
    used = {name: value.__globals__.get(name) for name in _global_names(value.__code__)}
    return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def _is_local(value: FunctionType | type) -> bool:
    """Says whether a function or class is known only to this process."""
    module = sys.modules.get(value.__module__)
    is_nested = "<" in value.__qualname__  # As in `<lambda>` and `make.<locals>.loss`.
    return not module or not _is_importable(module) or (is_nested and not _is_installed(module))


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _is_installed(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return not file or any(map(Path(file).is_relative_to, _INSTALLED))


def _hash_of_users_module(module: ModuleType) -> str | None:
    return None if _is_installed(module) else digest_path(Path(str(module.__file__)))
