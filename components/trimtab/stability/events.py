"""What the guard has to tell. An iteration's events are kept in its record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["nonfinite", "collapse", "rollback", "stop", "stall", "solved"]
EVENTS = "events"


@dataclass(frozen=True)
class Event:
    kind: Kind
    text: str


def events_of(records: Iterable[Mapping[str, Any]]) -> list[tuple[int, Event]]:
    """Each with its iteration."""
    return [(each["iteration"], Event(**own)) for each in records for own in each.get(EVENTS, ())]
