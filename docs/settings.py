"""Prints settings.md from the settings' own types: `make docs`."""

import json
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from trimtab.env_settings import PartSettings
from trimtab.envs.contract import EnvSettings
from trimtab.envs.registry import BUILT_IN, find_environment
from trimtab.settings import Settings
from trimtab.utils.settings import Section

INTRODUCTION = """# Settings

`params.yaml` is the one settings file. It is YAML 1.2 in UTF-8, so `1e-5` is a number. An unknown
or repeated key is an error. A key that is left out takes its default, but each section that
`dvc.yaml` lists under `params` must be there, if only as `sft: {}`. Aliases (`*name`) may add at
most 1,000,000 characters to a file.

The defaults under `rl` are SAMPO's; another `rl.algorithm` brings [its own](methods.md#presets).
`registry`, `compute`, `sampler`, `launch`, `workers`, `endpoints` and `checkpoints` rerun
no stage."""


def as_yaml(value: object) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value)


def is_section(kind: object) -> bool:
    return isinstance(kind, type) and get_origin(kind) is None and issubclass(kind, Section)


def rows(
    kind: type[Section], defaults: Section | None, prefix: str, skip: Container[str] = ()
) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        if name in skip:
            continue
        value = getattr(defaults, name) if defaults else field.default
        if optional := next(filter(is_section, get_args(field.annotation)), None):
            yield from rows(optional, None, f"{prefix}{name}.")
            continue
        if isinstance(value, Section):
            yield from rows(type(value), value, f"{prefix}{name}.")
            continue
        default = "required" if field.is_required() else f"`{as_yaml(value)}`"
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of: {', '.join(f'`{each}`' for each in get_args(field.annotation))}."
        yield f"| `{prefix}{name}` | {default} | {meaning} |"


def part_rows() -> Iterator[str]:
    for name, field in PartSettings.model_fields.items():
        default = {"weight": f"`{field.default}`", "env": "required"}.get(name, "`{}`")
        yield f"| `env.parts.NAME.{name}` | {default} | {field.description} |"


def table(title: str, lines: Iterator[str]) -> str:
    return "\n".join([f"## {title}", "", "| key | default | meaning |", "|---|---|---|", *lines])


def sections() -> Iterator[str]:
    for name, field in Settings.model_fields.items():
        if name == "env":
            yield table(name, rows(EnvSettings, None, "env."))
            for env in BUILT_IN:
                own = rows(find_environment(env).Settings, None, "env.", EnvSettings.model_fields)
                yield table(f"env: {env}", own)
            yield table("env: mix", part_rows())
        elif get_origin(field.annotation) is dict:
            yield table(name, rows(get_args(field.annotation)[1], None, f"{name}.NAME."))
        elif name == "seed":
            yield table(name, iter([f"| `seed` | `{field.default}` | {field.description} |"]))
        else:
            defaults = None if field.is_required() else field.default
            yield table(name, rows(field.annotation, defaults, f"{name}."))


if __name__ == "__main__":
    print(INTRODUCTION, *sections(), sep="\n\n")
