"""`trimtab init`."""

import json
import logging
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from dvc.repo import Repo

from trimtab.datasets.downloads import DATASETS
from trimtab.envs.registry import find_environment
from trimtab.errors import SettingsError
from trimtab.recipes import recipe_text, starter_files
from trimtab.settings import Settings, check_settings, dump_yaml, parse_yaml
from trimtab.stages.context import pipeline_text
from trimtab.stages.gitignore import ignore_outputs
from trimtab.tracking.provenance import git
from trimtab.utils.files import write_text
from trimtab.workspace import Workspace
from trimtab_flows.interrupts import sigint_ignored


def main(folder: Path, recipe: str, changes: list[str]) -> None:
    params = _customise(recipe_text(recipe), changes, folder)
    settings = _check(parse_yaml(params, recipe), folder, f"{recipe} with --set")
    for name in ("params.yaml", "dvc.yaml"):
        if (folder / name).exists():
            raise SettingsError(f"{folder / name} already exists. Choose another folder.")
    with sigint_ignored():
        folder.mkdir(parents=True, exist_ok=True)
        make_repositories(folder)
        write_text(folder / "dvc.yaml", pipeline_text())
        write_text(folder / "params.yaml", params)
        written = _write_starter_files(recipe, settings, folder)
    if written:
        print(f"Wrote the starter's {' and '.join(written)}. Replace them with your own.")
    print(f"Made a workspace from the {recipe} recipe. Next:")
    fetches = [f"trimtab data fetch {name}" for name in _missing_datasets(settings, folder)]
    print("  " + " && ".join([f"cd {shlex.quote(str(folder))}", *fetches, "trimtab run"]))


def _write_starter_files(recipe: str, settings: Settings | None, folder: Path) -> list[str]:
    """Writes those of the recipe's files that the settings name, and that are not there yet."""
    env = settings.env.model_dump(mode="json") if settings else {}
    named = {word for value in env.values() for word in re.split("[ :]", str(value))}
    files = starter_files(recipe)
    wanted = sorted(name for name in files if name in named and not (folder / name).exists())
    for name in wanted:
        write_text(folder / name, files[name])
    return wanted


def _missing_datasets(settings: Settings | None, folder: Path) -> list[str]:
    """Returns the datasets that the environment reads from `data/NAME`, if they are not there."""
    env = settings.env.model_dump(mode="json") if settings else {}
    paths = re.findall(r'"data/([^/"]+)', json.dumps(env))
    return [name for name in DATASETS if name in paths and not (folder / "data" / name).exists()]


def make_repositories(folder: Path) -> None:
    """Makes the folder a git and a DVC repository, where it is not one already."""
    if not (folder / ".git").exists():
        subprocess.run(["git", "init", "--quiet", "--initial-branch=main"], cwd=folder, check=True)
    if not (folder / ".dvc").exists():
        logging.getLogger("dvc").setLevel(logging.ERROR)
        with Repo.init(str(folder)) as repo, repo.config.edit() as config:
            config["core"].update(analytics=False, check_update=False)
        git(folder, "add", ".dvc/config")  # DVC has staged it as it was before the edit.
    ignore_outputs(Workspace(folder))


def _check(params: Any, folder: Path, where: str) -> Settings | None:
    """Returns the checked settings, or None if the environment's file is not there yet."""
    for env in _env_sections(params):
        if (name := _resolve_env_name(env["name"], folder)) is None:
            print(f"Put {env['name']} into {folder} before you run. The settings are checked then.")
            return None
        env["name"] = name
    return check_settings(params, where)


def _env_sections(params: Any) -> list[dict[str, Any]]:
    """Returns the `env` section, or those of a mixture's parts, as far as they have a name."""
    match params:
        case {"env": {"name": "mix", "parts": dict(parts)}}:
            return [env for part in parts.values() for env in _env_sections(part)]
        case {"env": {"name": str()} as env}:
            return [env]
    return []


def _resolve_env_name(name: str, folder: Path) -> str | None:
    """Resolves an environment's file against the workspace. Returns None if it is missing."""
    source, _, kind = name.rpartition(":")
    if not source.endswith(".py"):
        return name
    path = folder / Path(source).expanduser()
    return f"{path}:{kind}" if path.exists() else None


def _customise(recipe: str, changes: list[str], folder: Path) -> str:
    """Returns the recipe with the changes made and its comments kept."""
    if not changes:
        return recipe
    document = parse_yaml(recipe, "the recipe", kind="rt")
    # Names first, since a new name clears its section.
    for change in sorted(changes, key=lambda change: ".name=" not in change):
        _apply(document, change)
        if change.startswith("env.name="):
            _drop_prompt_of_another_format(document, folder)
    return dump_yaml(document)


def _drop_prompt_of_another_format(document: Any, folder: Path) -> None:
    name = _resolve_env_name(str(document["env"]["name"]), folder)
    with suppress(ValueError, SettingsError):  # The check of the settings will say so.
        if name and find_environment(name).reply_format != "tags":
            document["prompt"] = {}


def _apply(document: Any, change: str) -> None:
    key, equals, value = change.partition("=")
    *sections, name = key.strip().split(".")
    if not equals or not all((*sections, name)):
        raise SettingsError(f"--set takes KEY=VALUE, as in rl.iterations=50, not '{change}'.")
    for section in sections:
        if document.get(section) is None:
            document[section] = {}
        document = document[section]
        if not isinstance(document, dict):
            raise SettingsError(f"--set {change}: '{section}' is a value, with no keys under it.")
    parsed = parse_yaml(value, f"--set {key}", kind="rt")
    is_name = re.fullmatch(r"(model|env|env\.parts\.[^.]+\.env)\.name", key)
    if is_name and parsed != document.get(name):
        document.clear()  # The recipe's other keys were for its own environment or model.
    if key == "env.command":
        document.pop("run", None)  # It takes the place of the recipe's function.
    document[name] = parsed
