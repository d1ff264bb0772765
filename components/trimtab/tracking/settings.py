"""Settings for tracking, the registry and pruning."""

import re

from pydantic import Field, NonNegativeInt, PositiveInt

from trimtab.utils.settings import Section

REGISTRY_SCHEME = "models:/"


class RegistrySettings(Section):
    name: str = Field(default="trimtab-agent", pattern=r"^\w[\w.-]*$")
    """The name of the registered model, and of the MLflow experiment."""


class TrackingSettings(Section):
    episode_text: bool = True
    """False keeps observations, replies and logged conversations out of MLflow and `reports/`."""
    groups_per_iteration: NonNegativeInt = 2
    """How many of each RL iteration's groups are stored, for `trimtab episodes --iteration`."""
    max_traces: NonNegativeInt = 2000
    """The most episodes of an evaluation and its training that are logged as MLflow traces."""


class RetentionSettings(Section):
    refused_versions: NonNegativeInt | None = 3
    """How many of the newest refused versions stay in the registry. Null keeps all."""
    unfinished_runs: PositiveInt = 2
    """How many of each stage's newest unfinished runs keep their checkpoints."""
    downloads: int = Field(default=3, ge=3)
    """How many registered versions stay downloaded."""


def is_movable_version(name: str) -> bool:
    """Says whether a name refers to the registry by an alias and not by a version number."""
    return name.startswith(REGISTRY_SCHEME) and not re.fullmatch(r"models:/[^/@]+/\d+", name)
