"""`trimtab stage`."""

from trimtab.settings import load_settings
from trimtab.stages.runner import run_stage
from trimtab.workspace import Workspace
from trimtab_flows import jobs
from trimtab_flows.fork_server import hand_over
from trimtab_flows.processes import join_or_own
from trimtab_flows.terminal import TerminalReporter


def main(name: str) -> None:
    hand_over(name)
    workspace = Workspace.current()
    if jobs.is_rank(name):
        from trimtab_flows.rank import take_part

        take_part(name, workspace)
    with join_or_own(workspace), TerminalReporter() as reporter:
        if job := jobs.Job.of(name, load_settings(workspace.params)):
            job.run(workspace)
        else:
            run_stage(name, workspace, reporter)
