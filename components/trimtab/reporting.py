"""The callback through which the library reports, so that it needs no terminal and no tracker."""

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.episodes import Episode


class Reporter:
    """Hears what long work has to tell. This one ignores it all; subclasses show or store it."""

    def progress(self, label: str, done: int, total: int, note: str = "") -> None:
        """`done` of `total` units of the work called `label` are finished."""

    def message(self, text: str) -> None:
        """Something that the user should read."""

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        """The measurements of one SFT step or RL iteration."""

    def episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        """Episodes that are worth reading."""


SILENT = Reporter()
