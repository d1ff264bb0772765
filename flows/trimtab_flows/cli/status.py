"""`trimtab status`. Each part prints when it is known, so a later error hides nothing."""

import os
import time
from collections.abc import Iterator, Mapping

from trimtab.errors import TrimtabError
from trimtab.progress import format_duration
from trimtab.progress_file import Job, running_job
from trimtab.settings import load_settings
from trimtab.stages.context import FINGERPRINT, Context
from trimtab.workspace import Workspace
from trimtab_flows.failures import stage_failure
from trimtab_flows.staleness import UP_TO_DATE, StageStatus, stage_statuses

_HEADING_WIDTH = 14
_MAX_REASONS = 4


def main() -> None:
    workspace = Workspace.current()
    job = running_job(workspace.state)
    _show("Job", *(_describe_job(job) if job else ["Nothing is running."]))
    settings = load_settings(workspace.params)
    statuses = stage_statuses(Context(FINGERPRINT, workspace, settings), job.step if job else None)
    _show("Stages", *_describe_stages(statuses))
    has_work_left = not job and any(each != UP_TO_DATE for each in statuses.values())
    if has_work_left and isinstance(failure := stage_failure(workspace), TrimtabError):
        _show("Last error", *str(failure).splitlines())
    nothing = {"Champion": "No version is registered yet."}
    for heading, text in (_read_registry(workspace, settings.registry.name) or nothing).items():
        _show(heading, *text.splitlines())


def _show(heading: str, *lines: str) -> None:
    for index, line in enumerate(lines):
        print(f"{'' if index else heading:{_HEADING_WIDTH}}{line}".rstrip(), flush=True)


def _describe_job(job: Job) -> Iterator[str]:
    yield f"Process {job.process} is running {job.step or 'in this workspace'}."
    for label, work in job.work.items():
        left = work.seconds_left(now := time.time())
        parts = [
            f"{label} {work.done}/{work.total}",
            f"about {format_duration(left)} left" if left is not None else "",
            work.note,
            f"updated {format_duration(max(0.0, now - work.updated))} ago",
        ]
        yield ", ".join(filter(None, parts))


def _describe_stages(statuses: Mapping[str, StageStatus]) -> Iterator[str]:
    width = max(map(len, statuses), default=0) + 2
    for name, status in statuses.items():
        reasons = list(status.reasons[:_MAX_REASONS])
        if more := len(status.reasons) - len(reasons):
            reasons.append(f"and {more} more")
        yield f"{name:{width}}{status.state}{': ' if reasons else ''}{'; '.join(reasons)}"


def _read_registry(workspace: Workspace, name: str) -> dict[str, str]:
    if not (os.environ.get("MLFLOW_TRACKING_URI") or (workspace.state / "mlflow.db").exists()):
        return {}  # Connecting would create the database.
    # MLflow takes seconds to import.
    from trimtab.registry.overview import registry_overview
    from trimtab.tracking.store import open_store

    with open_store(workspace.state) as store:
        return registry_overview(store, name)
