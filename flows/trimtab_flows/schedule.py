"""The flow that a schedule starts. Prefect gives each tick a process of its own."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

from prefect import State, flow
from prefect.states import Completed

from trimtab.errors import BusyError, TrimtabError
from trimtab.workspace import Workspace
from trimtab_flows import dvc
from trimtab_flows.failures import announcing_failure
from trimtab_flows.flow_runs import close_crashed_run
from trimtab_flows.pipeline import run_pipeline
from trimtab_flows.processes import die_with_schedule, own
from trimtab_flows.status import nothing_to_do


@flow(name="trimtab-scheduled")
def tick(root: Path, from_champion: bool = False) -> str | State[None] | None:
    die_with_schedule()
    with announcing_failure(Workspace(root)), ExitStack() as held:
        try:
            os.chdir(root)  # The settings name files from there.
            held.enter_context(own(workspace := Workspace.current()))
            close_crashed_run(workspace)
            stages = dvc.stage_order(workspace)
            if version := nothing_to_do(workspace, stages, from_champion):
                return _told("UpToDate", f"Nothing has changed since version {version}.")
            return run_pipeline(workspace, stages, registers=True)
        except BusyError as error:
            return _told("Skipped", f"Skipped. {error}")
        except (TrimtabError, OSError) as error:
            print(f"Error: {error}", file=sys.stderr)
            raise


def _told(name: str, message: str) -> State[None]:
    print(message, file=sys.stderr)
    return Completed(name=name, message=message)
