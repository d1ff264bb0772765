"""What the HTML reports share. They hold no script, load nothing and escape all text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

Line = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    line: Line
    is_share: bool = False
    band: Line = ()
    """The outline of an area behind the line."""
    others: Sequence[Line] = ()
    """Faint lines to compare with."""
    marks: Sequence[tuple[float, str]] = ()

    @cached_property
    def bounds(self) -> tuple[float, float, float]:
        """The right, bottom and top."""
        dots = [dot for line in (self.line, self.band, *self.others) for dot in line]
        right, heights = max(x for x, _ in dots) or 1, [0, *(y for _, y in dots)]
        return right, min(heights), 1.0 if self.is_share else max(heights) or 1.0

    def x(self, value: float) -> float:
        return round(40 + 250 * value / self.bounds[0], 1)

    def points(self, line: Line) -> str:
        _, bottom, top = self.bounds
        return " ".join(f"{self.x(x)},{10 + 120 * (top - y) / (top - bottom):.1f}" for x, y in line)


def render(template: str, **values: Any) -> str:
    loader = PackageLoader("trimtab", "")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return pages.get_template(template).render(values)
