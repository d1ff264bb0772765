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
from trimtab_flows.planning import Plan, finished_version, plan_run
from trimtab_flows.status import describe_version, needs_gate

Results = dict[str, tasks.Outputs]

_POLL_SECONDS = 3


@dataclass(frozen=True)
class Outcome:
    """What a run did."""

    version: str | None
    """The registered version that holds `models/rl`, unless the run stopped before that."""
    summary: str
    is_up_to_date: bool
    """Whether there was nothing to learn."""


def run_flow(
    workspace: Workspace, until: str | None, from_champion: bool, plan: Plan | None
) -> Outcome:
    """Runs `run_pipeline` as the flow of `trimtab run`."""

    @flow(name="trimtab")
    def pipeline(root: Path, until: str | None, from_champion: bool) -> Outcome | State[None]:
        """Runs the stages that are out of date, and then registers, judges and prunes."""
        return run_pipeline(workspace, until, from_champion, plan)

    state = pipeline(workspace.root, until, from_champion, return_state=True)
    return cast(Outcome, flow_result(state))


def run_pipeline(
    workspace: Workspace, until: str | None, from_champion: bool, plan: Plan | None = None
) -> Outcome | State[None]:
    """Runs the pipeline's tasks in the current flow.

    Args:
        workspace: A workspace whose lock the caller holds.
        until: The last stage to run. With None all are run, and the model is registered.
        from_champion: Whether to teach the champion what is new.
        plan: What there is to do, if the caller has found that out already.

    Returns:
        What the run did, or the state of a cancelled flow run.
    """
    with track_flow_run(workspace) as cancellation:
        first, others = dvc.split_stages(workspace, until)
        outputs = run_stages(workspace, first)
        plan = plan or plan_run(workspace, others, not until, from_champion)
        return _carry_out(workspace, plan, outputs)
    return cast(State[None], cancellation.state)


def _carry_out(workspace: Workspace, plan: Plan, earlier: Results) -> Outcome:
    root, settings = workspace.root, load_settings(workspace.params)
    try:
        settings, outputs = _run_with_stable_settings(workspace, plan.stages, earlier)
        upstream: list[object] = [outputs.get("rl"), outputs.get("evaluate")]
        if dvc.needs_push(workspace):
            # The push comes first, so that whatever is registered can be restored.
            upstream.append(tasks.push(root, *outputs.values()))
        if not plan.registers:
            return Outcome(plan.version, plan.note, is_up_to_date=True)
        is_known = finished_version(workspace, settings) is not None
        version, decision = tasks.register(root, *upstream, settings=settings), None
        if needs_gate(workspace, settings, version):
            decision = tasks.gate(root, version, settings=settings)
        status = describe_version(workspace, settings.registry.name, version)
        tasks.prune(root, decision or version, settings=settings)
    finally:
        prune_folders(workspace, settings.retention)
    if is_known and plan.version:
        return Outcome(version, plan.note, is_up_to_date=True)
    note = "" if plan.version else plan.note
    if is_known:
        result = f"The best weights are still those of version {version}, so nothing is registered."
    else:
        result = f"The result is version {version}: {status}."
    return Outcome(version, f"{note} {result}".lstrip(), is_known and bool(note))


def run_stages(workspace: Workspace, stages: list[str], earlier: Results | None = None) -> Results:
    """Runs each stage's task on the results of those it depends on, and returns all results."""
    graph, outputs = dvc.stage_graph(workspace), dict(earlier or {})
    for name in stages:
        upstream = [outputs.get(each) for each in graph[name].upstream] if name in graph else []
        if name in stage_names():
            outputs[name] = getattr(tasks, name)(workspace.root, *upstream)
        else:
            outputs[name] = tasks.dvc_stage(workspace.root, name, *upstream)
    return outputs


def _run_with_stable_settings(
    workspace: Workspace, stages: list[str], earlier: Results
) -> tuple[Settings, Results]:
    """Repeats while the settings change, so that a version holds the settings that trained it."""
    passes = []  # Prefect knows a result by its `id`, which a freed one could pass on to another.
    while True:
        settings = load_settings(workspace.params)
        passes.append(run_stages(workspace, stages, earlier))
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


def flow_result(state: State[Any]) -> object:
    """Returns a finished flow's result, and raises `KeyboardInterrupt` if it was cancelled."""
    if state.is_cancelled():
        raise KeyboardInterrupt
    return state.result()
