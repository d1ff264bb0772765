"""A flow run obeys a cancellation in Prefect, and is closed there after a crash."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import State, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed

from trimtab.utils.files import read_json, write_json
from trimtab.workspace import Workspace
from trimtab_flows.failures import announce_failure

_POLL_SECONDS = 3


@dataclass
class Watch:
    is_cancelled: bool = False

    @property
    def state(self) -> State[None] | None:
        """For the flow to return."""
        return Cancelled(message="Cancelled in Prefect.") if self.is_cancelled else None


def result_of(state: State[Any]) -> str | None:
    if state.is_cancelled():
        raise KeyboardInterrupt
    return cast(str | None, state.result())


@contextmanager
def watched(workspace: Workspace) -> Iterator[Watch]:
    """Ends the block, as Ctrl-C would, when the flow run is cancelled.

    Prefect itself stops only a served run, and only if its own server was told.
    """
    close_crashed_run(workspace)
    run_id, watch, has_ended = UUID(flow_run.id), Watch(), threading.Event()

    def poll() -> None:
        while not watch.is_cancelled and not has_ended.wait(_POLL_SECONDS):
            # A served run gets one more wait, in which its runner may stop it.
            if _is_cancelling(run_id) and not has_ended.wait(_POLL_SECONDS):
                watch.is_cancelled = True
                os.kill(os.getpid(), signal.SIGINT)

    write_json(workspace.open_flow_run, {"id": str(run_id)})
    threading.Thread(target=poll, daemon=True).start()
    try:
        yield watch
    except KeyboardInterrupt:
        if not watch.is_cancelled:
            raise
    finally:
        has_ended.set()
        workspace.open_flow_run.unlink(missing_ok=True)


def close_crashed_run(workspace: Workspace) -> None:
    """Only for the workspace's owner."""
    if not workspace.open_flow_run.exists():
        return
    run_id = UUID(read_json(workspace.open_flow_run)["id"])
    why = "Its process ended without a word. The next run goes on from the last checkpoint."
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        run = client.read_flow_run(run_id)
        of_the_run = FlowRunFilter(id=FlowRunFilterId(any_=[run_id]))
        for each in client.read_task_runs(flow_run_filter=of_the_run):
            if each.state and not each.state.is_final():
                client.set_task_run_state(each.id, Crashed(message=why), force=True)
        if run.state and not run.state.is_final():
            client.set_flow_run_state(run_id, Crashed(message=why), force=True)
        announce_failure(workspace, f"The run {run.name} crashed. {why}")
    workspace.open_flow_run.unlink()


def _is_cancelling(run_id: UUID) -> bool:
    with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
        state = client.read_flow_run(run_id).state
        return bool(state and (state.is_cancelling() or state.is_cancelled()))
    return False
