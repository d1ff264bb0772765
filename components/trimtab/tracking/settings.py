import re

from pydantic import Field

from trimtab.section import Section

REGISTRY_SCHEME = "models:/"


class RegistrySettings(Section):
    name: str = Field(default="trimtab-agent", pattern=r"^\w[\w.-]*$")
    """The name of the registered model, and of the MLflow experiment."""


def is_movable_version(name: str) -> bool:
    """Whether a name points into the registry at something other than a version number."""
    return name.startswith(REGISTRY_SCHEME) and not re.fullmatch(r"models:/[^/@]+/\d+", name)
