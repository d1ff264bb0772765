"""Shows a run's progress and messages on standard error."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from trimtab.callbacks import Callback

_SECONDS_BETWEEN_LINES = 15


class ProgressCallback(Callback):
    """Shows progress bars on a terminal, and otherwise a line every few seconds."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            refresh_per_second=2,
        )
        self._began: dict[str, tuple[TaskID, float, int]] = {}
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.live.stop()

    def on_message(self, text: str) -> None:
        self._console.print(text)

    def on_progress(self, label: str, done: int, total: int, note: str = "") -> None:
        now = time.monotonic()
        if label not in self._began:
            self._began[label] = self._bars.add_task(label, total=total, status=""), now, done
        bar, began, done_before = self._began[label]
        timing = ""
        if done > done_before:
            left = (now - began) / (done - done_before) * (total - done)
            shown = format_duration(left if done < total else now - began)
            timing = f"{shown} left" if done < total else f"in {shown}"
        status = ", ".join(filter(None, [timing, note]))
        if self._console.is_terminal:
            self._bars.start()
            self._bars.update(bar, completed=done, status=status)
        elif timing and (done == total or now - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = now
            self.on_message(f"{label} {done}/{total} {status}")


def format_duration(seconds: float) -> str:
    """Formats a duration as MM:SS, with hours and days if it has any."""
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
