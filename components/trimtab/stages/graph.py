"""What each stage reads, taken from the `dvc.yaml` that every workspace starts with."""

from functools import cache
from importlib.resources import files
from typing import Any

from trimtab.settings import parse_yaml

FINGERPRINT = "fingerprint"


def pipeline_text() -> str:
    return files("trimtab.stages").joinpath("pipeline.yaml").read_text(encoding="utf-8")


@cache
def _stages() -> dict[str, Any]:
    return dict(parse_yaml(pipeline_text(), "dvc.yaml")["stages"])


def stage_names() -> list[str]:
    """The stages that compute something, in order."""
    return [name for name in _stages() if name != FINGERPRINT]


def sections_of(stage: str) -> list[str]:
    return list(_stages()[stage].get("params", []))


def inputs_of(stage: str) -> list[str]:
    """The outputs of earlier stages that this one reads."""
    return [path for path in _stages()[stage].get("deps", []) if not path.startswith(".trimtab")]
