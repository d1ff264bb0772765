"""`trimtab stage`."""

from trimtab.stages.runner import run_stage
from trimtab.workspace import Workspace
from trimtab_flows.processes import join_or_own
from trimtab_flows.terminal import TerminalReporter


def main(name: str) -> None:
    workspace = Workspace.current()
    with join_or_own(workspace), TerminalReporter() as reporter:
        run_stage(name, workspace, reporter)
