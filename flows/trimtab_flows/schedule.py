"""The flow that a schedule starts. Prefect gives each tick a process of its own."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from prefect import State, flow
from prefect.states import Completed

from trimtab.errors import BusyError, TrimtabError
from trimtab.utils.processes import die_with
from trimtab.workspace import Workspace
from trimtab_flows.failures import notify_on_failure
from trimtab_flows.locking import lock_workspace
from trimtab_flows.pipeline import Outcome, close_crashed_run, run_pipeline

SCHEDULE_PID = "TRIMTAB_SCHEDULE_PID"
"""The variable in which `trimtab schedule` gives its process id. A work pool does not set it."""
SCHEDULE_ROOT = "TRIMTAB_SCHEDULE_ROOT"
"""The workspace whose embedded server runs the schedule. A shared server does not set it."""


@flow(name="trimtab-scheduled")
def tick(root: Path, from_champion: bool = False) -> State[Any]:
    """Does what `trimtab run` does, or ends as `Skipped` if the workspace is busy.

    Args:
        root: The workspace's folder.
        from_champion: Whether to teach the champion the tasks and logs that are new to it.
    """
    if SCHEDULE_PID in os.environ:
        die_with(int(os.environ[SCHEDULE_PID]))
    # A moved or copied database may hold ticks that were scheduled for the old folder.
    root = Path(os.environ.get(SCHEDULE_ROOT, root))
    with notify_on_failure(Workspace(root)), ExitStack() as stack:
        try:
            os.chdir(root)  # Paths in the settings are relative to the workspace.
            stack.enter_context(lock_workspace(workspace := Workspace.current()))
            close_crashed_run(workspace)
            outcome = run_pipeline(workspace, None, from_champion)
            if not isinstance(outcome, Outcome):
                return outcome
            name = "UpToDate" if outcome.is_up_to_date else "Completed"
            return _end(name, outcome.summary, outcome.version)
        except BusyError as error:
            return _end("Skipped", f"Skipped. {error}")
        except (TrimtabError, OSError) as error:
            print(f"Error: {error}", file=sys.stderr)
            raise


def _end(state_name: str, message: str, version: str | None = None) -> State[Any]:
    print(message, file=sys.stderr)
    return Completed(name=state_name, message=message, data=version)
