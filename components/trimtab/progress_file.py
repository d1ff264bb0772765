"""Keeps a running job's progress in a file, from which `trimtab status` reads it."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from trimtab.callbacks import Callback
from trimtab.errors import DataError
from trimtab.utils.files import read_json, write_json
from trimtab.utils.locks import lock_holder

_FILE = "progress.json"
_LOCK = "run.lock"
_SECONDS_BETWEEN_WRITES = 1.0


class Work(BaseModel):
    """One progress bar. Its times are in seconds since the epoch."""

    done: int
    total: int
    note: str
    updated: float
    began: float
    done_before: int
    """How much was done when it began, as after a resume."""

    def seconds_left(self, now: float) -> float | None:
        """Extends the mean rate so far. Returns None until there is a rate."""
        if self.done <= self.done_before:
            return None
        per_unit = (self.updated - self.began) / (self.done - self.done_before)
        return per_unit * (self.total - self.done) - min(now - self.updated, per_unit)


class Job(BaseModel):
    """What the process that holds a workspace is doing."""

    process: str | None
    step: str | None = None
    """The stage or other step of the flow, or None between two of them."""
    work: dict[str, Work] = {}
    """The step's unfinished progress bars, by label."""


def running_job(state: Path) -> Job | None:
    """Returns the job that holds the workspace whose `.trimtab` folder is `state`, if any."""
    if (process := lock_holder(state / _LOCK)) is None:
        return None
    with suppress(DataError):  # There is no file between two steps.
        job = Job.model_validate(read_json(state / _FILE))
        if job.process == process:  # Otherwise a killed job left it.
            return job
    return Job(process=process)


class ProgressFile(Callback):
    """Records one step's progress. It writes only inside its `with` block, under the run's lock."""

    def __init__(self, state: Path, step: str) -> None:
        self._state, self._step = state, step
        self._job: Job | None = None
        self._last_write = 0.0

    def __enter__(self) -> Self:
        self._job = Job(process=lock_holder(self._state / _LOCK), step=self._step)
        self._write(self._job)
        return self

    def __exit__(self, *_: object) -> None:
        self._job = None
        (self._state / _FILE).unlink(missing_ok=True)

    def on_progress(self, label: str, done: int, total: int, note: str = "") -> None:
        if self._job is None:
            return
        now, before = time.time(), self._job.work.pop(label, None)
        began, first = (before.began, before.done_before) if before else (now, done)
        if done < total:
            self._job.work[label] = Work(
                done=done, total=total, note=note, updated=now, began=began, done_before=first
            )
        is_due = time.monotonic() - self._last_write >= _SECONDS_BETWEEN_WRITES
        if is_due or not before or done >= total:
            self._write(self._job)

    def _write(self, job: Job) -> None:
        write_json(self._state / _FILE, job.model_dump())
        self._last_write = time.monotonic()
