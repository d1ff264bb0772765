"""`trimtab stage`."""

import os
from contextlib import AbstractContextManager, suppress

import psutil

from trimtab.settings import load_settings
from trimtab.stages.runner import run_stage
from trimtab.utils.processes import die_with
from trimtab.workspace import Workspace
from trimtab_flows import launch
from trimtab_flows.failures import record_failure
from trimtab_flows.interrupts import OWNER_PID
from trimtab_flows.locking import lock_workspace
from trimtab_flows.stage_output import stage_callback


def main(name: str) -> None:
    workspace = Workspace.current()
    if launch.is_rank(name):
        launch.run_rank(name, workspace)
    with _join_run_or_lock(workspace), stage_callback() as callback:
        if job := launch.Job.for_stage(name, load_settings(workspace.params)):
            job.run(workspace)
        else:
            run_stage(name, workspace, callback)


def _join_run_or_lock(workspace: Workspace) -> AbstractContextManager[None]:
    """Reports to the run that started this stage. Without one, takes the workspace lock itself."""
    if OWNER_PID in os.environ:
        die_with(int(os.environ[OWNER_PID]))
        return record_failure(workspace)
    if "DVC_STAGE" in os.environ:
        die_with(_dvc_pid())
    return lock_workspace(workspace)


def _dvc_pid() -> int:
    """Skips any shells between DVC and the stage. They have DVC_STAGE set, and DVC does not."""
    ancestor = psutil.Process(os.getppid())
    with suppress(psutil.Error):
        while "DVC_STAGE" in ancestor.environ():
            ancestor = psutil.Process(ancestor.ppid())
    return int(ancestor.pid)
