"""Checks for the optional libraries that some environments need."""

from functools import cache
from importlib.metadata import version
from importlib.util import find_spec

from trimtab.errors import SettingsError

library_version = cache(version)


@cache
def require_extra(extra: str, *modules: str) -> None:
    """Raises a SettingsError that says how to install `extra` if any of `modules` is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise SettingsError(
            f"This environment needs {missing[0]}. In Trimtab's checkout, run "
            f"`make extras`, or `pip install '.[{extra}]'`."
        )
