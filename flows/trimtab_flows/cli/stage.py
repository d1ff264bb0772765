"""`trimtab stage`."""

from trimtab.progress import ProgressCallback
from trimtab.settings import load_settings
from trimtab.stages.runner import run_stage
from trimtab.workspace import Workspace
from trimtab_flows import launch
from trimtab_flows.processes import join_or_own


def main(name: str) -> None:
    workspace = Workspace.current()
    if launch.is_rank(name):
        from trimtab_flows.launch import run_rank

        run_rank(name, workspace)
    with join_or_own(workspace), ProgressCallback() as callback:
        if job := launch.Job.of(name, load_settings(workspace.params)):
            job.run(workspace)
        else:
            run_stage(name, workspace, callback)
