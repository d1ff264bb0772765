"""Complete `params.yaml` files to start a workspace from."""

from importlib.resources import files

from trimtab.errors import SettingsError
from trimtab.section import suggest


def recipe_names() -> list[str]:
    names = (file.name for file in files(__name__).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def recipe_text(name: str) -> str:
    if name not in recipe_names():
        raise SettingsError(f"There is no recipe '{name}'. {suggest(name, recipe_names())}")
    return files(__name__).joinpath(f"{name}.yaml").read_text(encoding="utf-8")
