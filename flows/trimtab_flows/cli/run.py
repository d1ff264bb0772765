"""`trimtab run`."""

from trimtab.errors import SettingsError
from trimtab.settings import load_settings
from trimtab.utils.processes import interrupt_on_signals
from trimtab.utils.settings import suggest
from trimtab.workspace import Workspace
from trimtab_flows import dvc
from trimtab_flows.cli.output import show_run
from trimtab_flows.failures import notify_on_failure
from trimtab_flows.locking import lock_workspace
from trimtab_flows.prefect_server import prefect_api
from trimtab_flows.status import describe_version, is_up_to_date, prepare_run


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
    stages = list(dvc.stage_graph(workspace))
    if until is not None and until not in stages:
        raise SettingsError(f"There is no stage '{until}'. {suggest(until, stages)}")
    stages = stages[: stages.index(until) + 1] if until else stages
    version = None if until else prepare_run(workspace, stages, from_champion)
    is_done = is_up_to_date(workspace, stages) if until else bool(version)
    if is_done and not workspace.open_flow_run.exists():
        print("Nothing to do: every stage is up to date.")
        return version
    is_gated = not until and load_settings(workspace.params).promotion.automatic
    preload = ["trimtab.registry.gate"] if is_gated else []
    with prefect_api(workspace, preload=preload):
        # Prefect reads its address when it is imported.
        from trimtab_flows.pipeline import flow_result, pipeline

        return flow_result(pipeline(workspace.root, stages, not until, return_state=True))
