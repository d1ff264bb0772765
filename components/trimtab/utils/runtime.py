"""Process-wide tuning of the allocator, the garbage collector and imports."""

import atexit
import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, which saves a page fault on each new tensor page."""
    with suppress(AttributeError):  # Other C libraries have no mallopt.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def collect_garbage_less_often() -> None:
    """Tunes the garbage collector for a process of Trimtab's own, and never for a caller's.

    Imports and rollouts make millions of objects and few cycles, which the default settings scan
    again and again. The last collections, at exit, would take most of a second after PyTorch.
    """
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def import_quickly(name: str) -> ModuleType:
    """Imports a module with the garbage collector paused, and never collects its objects."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def skip_optional_import(name: str) -> Iterator[None]:
    """Makes a module that is not imported yet look uninstalled inside the block."""
    if name in sys.modules:
        yield
        return
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
