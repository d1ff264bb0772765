"""The Prefect flow: one task per DVC stage, then the push, registration, the gate and pruning."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from prefect import State, flow, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRun
from prefect.states import Completed

from trimtab.errors import TransientError
from trimtab.progress import ProgressCallback
from trimtab.registry.lineage import publish
from trimtab.registry.pruning import prune_folders, prune_versions
from trimtab.settings import Settings, load_settings
from trimtab.stages.context import FINGERPRINT, Context
from trimtab.tracking.store import open_store
from trimtab.utils.runtime import import_quickly
from trimtab.workspace import Workspace
from trimtab_flows import dvc
from trimtab_flows.dvc import reproduce
from trimtab_flows.flow_runs import watched
from trimtab_flows.status import awaits_gate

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


@_retrying_task(task_run_name="push")
def push(workspace: Workspace) -> None:
    print("==> push", file=sys.stderr)
    print(f"Sent {dvc.push(workspace)} files to the DVC remote.", file=sys.stderr)


@_retrying_task(task_run_name="register")
def register(workspace: Workspace, settings: Settings) -> str:
    print("==> register", file=sys.stderr)
    return publish(workspace, settings)


@_retrying_task(task_run_name="gate")
def gate(workspace: Workspace, settings: Settings, version: str) -> State[None]:
    print("==> gate", file=sys.stderr)
    challenge = import_quickly("trimtab.registry.challenge").challenge
    with open_store(workspace.state) as store, ProgressCallback() as callback:
        decision = challenge(
            Context("evaluate", workspace, settings, callback), store, version, unattended=True
        )
    print(decision, file=sys.stderr)
    create_markdown_artifact(str(decision).replace("\n", "\n\n", 1), key="trimtab-gate")
    return Completed(name="Promoted" if decision.promoted else "Refused", message=str(decision))


@_retrying_task(task_run_name="prune")
def prune(workspace: Workspace, settings: Settings) -> None:
    with open_store(workspace.state) as store:
        if gone := prune_versions(store, settings, partial(dvc.uncache, workspace)):
            print(f"Pruned the refused versions {', '.join(gone)}.", file=sys.stderr)


def _run_stages(workspace: Workspace, stages: list[str]) -> Settings:
    """Until the settings stand still, so that a version never holds others than trained it."""
    while True:
        settings = load_settings(workspace.params)
        for name in stages:
            stage(workspace.root, name)
        if load_settings(workspace.params) == settings:
            return settings
        print("params.yaml changed during the run. Redoing what that touches.", file=sys.stderr)
        reproduce(workspace, FINGERPRINT)


def run_pipeline(
    workspace: Workspace, stages: list[str], registers: bool
) -> str | State[None] | None:
    """Gives the number of the registered version. For a flow that owns the workspace."""
    settings, version = load_settings(workspace.params), None
    with watched(workspace) as watch:
        try:
            settings = _run_stages(workspace, stages)
            if dvc.awaits_push(workspace):
                push(workspace)  # First, so that whatever is registered can be restored.
            if registers:
                version = register(workspace, settings)
                if awaits_gate(workspace, settings, version):
                    gate(workspace, settings, version)
                prune(workspace, settings)
        finally:
            prune_folders(workspace, settings.retention)
    return watch.state or version


@flow(name="trimtab")
def pipeline(root: Path, stages: list[str], registers: bool = True) -> str | State[None] | None:
    return run_pipeline(Workspace(root), stages, registers)
