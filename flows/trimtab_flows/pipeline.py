"""The Prefect flow of `trimtab run`, and the handling of a cancelled or crashed flow run."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import State, flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed

from trimtab.registry.pruning import prune_folders
from trimtab.settings import Settings, load_settings
from trimtab.stages.context import FINGERPRINT, stage_names
from trimtab.utils.files import read_json, write_json
from trimtab.workspace import Workspace
from trimtab_flows import dvc, tasks
from trimtab_flows.failures import notify_failure
from trimtab_flows.status import needs_gate

_POLL_SECONDS = 3


@flow(name="trimtab")
def pipeline(root: Path, stages: list[str], registers: bool = True) -> str | State[None] | None:
    """Runs the stages that are out of date, and then registers, judges and prunes."""
    return run_pipeline(Workspace(root), stages, registers)


def run_pipeline(
    workspace: Workspace, stages: list[str], registers: bool
) -> str | State[None] | None:
    """Runs the pipeline's tasks in the current flow.

    Args:
        workspace: A workspace whose lock the caller holds, and whose fingerprints are fresh.
        stages: The stages to run, each after those that it depends on.
        registers: Whether to register the model afterwards.

    Returns:
        The registered version's number if there is one, or the state of a cancelled flow run.
    """
    root, settings, version = workspace.root, load_settings(workspace.params), None
    with track_flow_run(workspace) as cancellation:
        try:
            settings, outputs = _run_with_stable_settings(workspace, stages)
            upstream: list[object] = [outputs.get("rl"), outputs.get("evaluate")]
            if dvc.needs_push(workspace):
                # The push comes first, so that whatever is registered can be restored.
                upstream.append(tasks.push(root, *outputs.values()))
            if registers:
                version, decision = tasks.register(root, *upstream, settings=settings), None
                if needs_gate(workspace, settings, version):
                    decision = tasks.gate(root, version, settings=settings)
                tasks.prune(root, decision or version, settings=settings)
        finally:
            prune_folders(workspace, settings.retention)
    return cancellation.state or version


def run_stages(workspace: Workspace, stages: list[str]) -> dict[str, tasks.Outputs]:
    """Runs each stage's task on the results of those it depends on, and returns the results."""
    graph = dvc.stage_graph(workspace)
    outputs: dict[str, tasks.Outputs] = {}
    for name in stages:
        upstream = [outputs.get(each) for each in graph[name].upstream] if name in graph else []
        if name in stage_names():
            outputs[name] = getattr(tasks, name)(workspace.root, *upstream)
        else:
            outputs[name] = tasks.dvc_stage(workspace.root, name, *upstream)
    return outputs


def _run_with_stable_settings(
    workspace: Workspace, stages: list[str]
) -> tuple[Settings, dict[str, tasks.Outputs]]:
    """Repeats while the settings change, so that a version holds the settings that trained it."""
    passes = []  # Prefect knows a result by its `id`, which a freed one could pass on to another.
    while True:
        settings = load_settings(workspace.params)
        passes.append(run_stages(workspace, stages))
        if load_settings(workspace.params) == settings:
            return settings, passes[-1]
        print("params.yaml changed during the run. Redoing what that touches.", file=sys.stderr)
        dvc.reproduce(workspace, FINGERPRINT)


@dataclass
class Cancellation:
    """Records whether the flow run was cancelled in Prefect."""

    is_requested: bool = False

    @property
    def state(self) -> State[None] | None:
        """Returns the state for a cancelled flow to return, and None for any other."""
        return Cancelled(message="Cancelled in Prefect.") if self.is_requested else None


@contextmanager
def track_flow_run(workspace: Workspace) -> Iterator[Cancellation]:
    """Records the current flow run in the workspace, and ends the block if the run is cancelled.

    The record lets the next run close this one after a crash. Prefect itself stops only a served
    run, and only if the cancellation went to its own server.
    """
    close_crashed_run(workspace)
    run_id, cancellation, has_ended = UUID(flow_run.id), Cancellation(), threading.Event()

    def poll() -> None:
        while not cancellation.is_requested and not has_ended.wait(_POLL_SECONDS):
            # A served run gets one more wait, in which its runner may stop it.
            if _is_cancelling(run_id) and not has_ended.wait(_POLL_SECONDS):
                cancellation.is_requested = True
                os.kill(os.getpid(), signal.SIGINT)

    write_json(workspace.open_flow_run, {"id": str(run_id), "root": str(workspace.root.resolve())})
    threading.Thread(target=poll, daemon=True).start()
    try:
        yield cancellation
    except KeyboardInterrupt:
        if not cancellation.is_requested:
            raise
    finally:
        has_ended.set()
        workspace.open_flow_run.unlink(missing_ok=True)


def _is_cancelling(run_id: UUID) -> bool:
    with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
        state = client.read_flow_run(run_id).state
        return bool(state and (state.is_cancelling() or state.is_cancelled()))
    return False


def close_crashed_run(workspace: Workspace) -> None:
    """Marks a flow run that was left open as crashed. The caller must hold the workspace lock."""
    if not workspace.open_flow_run.exists():
        return
    note = read_json(workspace.open_flow_run)
    original = Workspace(Path(note.get("root", workspace.root))).open_flow_run
    if original.exists() and not original.samefile(workspace.open_flow_run):
        workspace.open_flow_run.unlink()  # It was copied from a workspace whose run may be alive.
        return
    run_id = UUID(note["id"])
    reason = "Its process ended unexpectedly. The next run resumes from the last checkpoint."
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        run = client.read_flow_run(run_id)
        run_filter = FlowRunFilter(id=FlowRunFilterId(any_=[run_id]))
        for each in client.read_task_runs(flow_run_filter=run_filter):
            if each.state and not each.state.is_final():
                client.set_task_run_state(each.id, Crashed(message=reason), force=True)
        if run.state and not run.state.is_final():
            client.set_flow_run_state(run_id, Crashed(message=reason), force=True)
        notify_failure(workspace, f"The run {run.name} crashed. {reason}")
    workspace.open_flow_run.unlink()


def flow_result(state: State[Any]) -> str | None:
    """Returns a finished flow's result, and raises `KeyboardInterrupt` if it was cancelled."""
    if state.is_cancelled():
        raise KeyboardInterrupt
    return cast(str | None, state.result())
