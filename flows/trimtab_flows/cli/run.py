"""`trimtab run`."""

from trimtab.settings import load_settings
from trimtab.utils.processes import interrupt_on_signals
from trimtab.workspace import Workspace
from trimtab_flows import dvc
from trimtab_flows.cli.output import show_run
from trimtab_flows.failures import notify_on_failure
from trimtab_flows.locking import lock_workspace
from trimtab_flows.planning import plan_run
from trimtab_flows.prefect_server import prefect_api
from trimtab_flows.status import describe_version


def main(until: str | None, from_champion: bool) -> None:
    workspace = Workspace.current()
    interrupt_on_signals()
    with notify_on_failure(workspace):
        load_settings(workspace.params)
        with lock_workspace(workspace):
            version = _run(workspace, until, from_champion)
    if version:
        settings = load_settings(workspace.params)
        status = describe_version(workspace, settings.registry.name, version)
        show_run(workspace, settings, version, status)
    else:
        print(f"Stopped after {until}. `trimtab run` continues from there.")


def _run(workspace: Workspace, until: str | None, from_champion: bool) -> str | None:
    first, others = dvc.split_stages(workspace, until)
    plan = None
    # Planning here saves starting Prefect, unless a stage of the user's has to run before it.
    if not (first and dvc.stale_stages(workspace, first)):
        plan = plan_run(workspace, others, not until, from_champion)
        if not (plan.stages or dvc.needs_push(workspace) or workspace.open_flow_run.exists()):
            why = f". {plan.note}" if from_champion else ": every stage is up to date."
            print(f"Nothing to do{why}")
            return plan.version
    registers = plan.registers if plan else not until
    is_gated = registers and load_settings(workspace.params).promotion.automatic
    preload = ["trimtab.registry.gate"] if is_gated else []
    with prefect_api(workspace, preload=preload):
        # Prefect reads its address when it is imported.
        from trimtab_flows.pipeline import run_flow

        outcome = run_flow(workspace, until, from_champion, plan)
    if outcome.summary:
        print(outcome.summary)
    return outcome.version
