"""Imports of the large libraries, which are most of the time that a command takes to start."""

import gc
from importlib import import_module
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """With the garbage collector held off, then and later: a module's objects are never garbage."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
