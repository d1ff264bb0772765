"""Carries a stage's messages and progress to the Prefect task that runs it.

The task reads the stage's output from a pipe, so the stage cannot draw progress bars itself. It
writes each event as a marked line of JSON, which survives any launcher, and the task draws them.
"""

import json
import os
import sys
from contextlib import AbstractContextManager, nullcontext, suppress

from trimtab.callbacks import Callback
from trimtab.progress import ProgressCallback

WRITE_EVENTS = "TRIMTAB_WRITE_EVENTS"
"""The variable that tells a stage that a task reads its output."""

_MARK = "[trimtab event] "


class _EventWriter(Callback):
    def on_message(self, text: str) -> None:
        self._write({"message": text})

    def on_progress(self, label: str, done: int, total: int, note: str = "") -> None:
        self._write({"progress": [label, int(done), int(total), note]})

    def _write(self, event: dict[str, object]) -> None:
        with suppress(BrokenPipeError):  # The run was killed, and this process is about to be.
            sys.stderr.write(f"{_MARK}{json.dumps(event)}\n")


def stage_callback() -> AbstractContextManager[Callback]:
    """Returns the callback through which a stage's process reports to the user."""
    return nullcontext(_EventWriter()) if WRITE_EVENTS in os.environ else ProgressCallback()


def relay(line: str, events: Callback, other_output: Callback) -> None:
    """Passes one line of a stage's output on.

    Args:
        line: The line, without its line break.
        events: Receives the stage's own messages and progress.
        other_output: Receives anything else as a message, such as what the user's code prints.
    """
    before, mark, payload = line.partition(_MARK)
    try:
        event = json.loads(payload) if mark else None
    except ValueError:  # Another process wrote into the middle of the line.
        event = None
    # Of a line that redraws itself, such as tqdm's, only the last state is worth showing.
    text = (before if event else line).rstrip("\r").rpartition("\r")[2]
    if text or not event:
        other_output.on_message(text)
    match event:
        case {"message": message}:
            events.on_message(message)
        case {"progress": progress}:
            events.on_progress(*progress)
