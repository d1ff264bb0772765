"""Holds the built-in recipes (complete `params.yaml` files) and arena files."""

from importlib.resources import files
from importlib.resources.abc import Traversable

from trimtab.errors import SettingsError
from trimtab.utils.settings import suggest


def recipe_names() -> list[str]:
    return _names(files(__name__))


def recipe_text(name: str) -> str:
    """Returns the YAML of the recipe called `name`, or raises a SettingsError."""
    if name not in recipe_names():
        raise SettingsError(f"There is no recipe '{name}'. {suggest(name, recipe_names())}")
    return files(__name__).joinpath(f"{name}.yaml").read_text(encoding="utf-8")


def starter_files(name: str) -> dict[str, str]:
    """Returns the texts of the files that come with a recipe, by their names."""
    folder = files(__name__) / name
    found = (file for file in folder.iterdir() if file.is_file()) if folder.is_dir() else ()
    return {file.name: file.read_text(encoding="utf-8") for file in found}


def arena_names() -> list[str]:
    return _names(files(__name__) / "arenas")


def arena_text(name: str) -> str:
    """Returns the YAML of the arena file called `name`, which is one of `arena_names()`."""
    return (files(__name__) / "arenas" / f"{name}.yaml").read_text(encoding="utf-8")


def _names(folder: Traversable) -> list[str]:
    names = (file.name for file in folder.iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))
