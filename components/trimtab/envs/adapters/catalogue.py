"""Holds what the adapters of packages with many named task generators share."""

import io
import random
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from trimtab.episodes import Task
from trimtab.errors import SettingsError
from trimtab.utils.settings import suggest

_GLOBALS_LOCK = threading.RLock()


def _as_mapping(given: Any) -> Any:
    if isinstance(given, dict):
        return {name: {} if options is None else options for name, options in given.items()}
    names = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("should be a name, a list of names, or a mapping from names to options")
    return {name: {} for name in names}


Selection = Annotated[dict[str, dict[str, Any]], BeforeValidator(_as_mapping), Field(min_length=1)]
"""The options of each chosen generator, by its name. A name or a list of names is also accepted."""


def check_name(key: str, name: str, known: Collection[str], usable: Iterable[str]) -> None:
    """Raises a SettingsError that suggests one of `usable` if `name` is not `known`."""
    if name not in known:
        raise SettingsError(f"{key}: there is no '{name}'. {suggest(name, sorted(usable))}")


def first_of_each_id(tasks: Iterable[Task]) -> Iterator[Task]:
    """Replaces each task with the first of its id, since two seeds can give the same problem."""
    first: dict[str, Task] = {}
    return (first.setdefault(task.id, task) for task in tasks)


class PrivateGlobals:
    """Gives a package its own state of Python's and NumPy's global random generators.

    Episodes that share a process then neither disturb each other nor the caller.
    """

    def __init__(self, seed: int) -> None:
        self._state: Any = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Swaps the state in for a block, and hides the debugging lines that the package prints."""
        with _GLOBALS_LOCK, redirect_stdout(io.StringIO()):
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def _swap(self) -> None:
        python, numpy = self._state
        self._state = random.getstate(), np.random.get_state()
        random.setstate(python)
        np.random.set_state(numpy)
