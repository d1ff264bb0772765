"""The Prefect flow: one task per DVC stage, then registration."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from prefect import State, flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRun
from prefect.states import Completed

from trimtab.errors import TransientError
from trimtab.settings import load_settings
from trimtab.workspace import Workspace
from trimtab_flows.publishing import publish
from trimtab_flows.repro import reproduce

RETRY_DELAYS: list[float] = [2, 20]


def _is_transient(_task: Any, run: TaskRun, state: State[Any]) -> bool:
    """A failed validation, a bad setting or a bug would only fail again."""
    error = state.data
    if not isinstance(error, TransientError):
        return False
    if run.run_count <= len(RETRY_DELAYS):
        print(f"{error} Trying again.", file=sys.stderr)
    return True


_retrying_task = partial(
    task,
    cache_policy=NO_CACHE,  # DVC decides what is up to date.
    retries=len(RETRY_DELAYS),
    retry_delay_seconds=RETRY_DELAYS,
    retry_condition_fn=_is_transient,
)


@_retrying_task(task_run_name="{name}")
def stage(root: Path, name: str) -> State[None]:
    print(f"==> {name}", file=sys.stderr)
    if reproduce(Workspace(root), name):
        return Completed()
    print("Up to date.", file=sys.stderr)
    return Completed(name="UpToDate")


@_retrying_task(task_run_name="register")
def register_model(root: Path) -> str:
    print("==> register", file=sys.stderr)
    workspace = Workspace(root)
    return publish(workspace, load_settings(workspace.params))


@flow(name="trimtab")
def pipeline(root: Path, stages: list[str], registers: bool = True) -> str | None:
    """Gives the number of the registered version."""
    for name in stages:
        stage(root, name)
    return register_model(root) if registers else None
