"""`trimtab run`."""

from trimtab.errors import SettingsError
from trimtab.settings import load_settings
from trimtab.utils.settings import suggest
from trimtab.workspace import Workspace
from trimtab_flows import dvc
from trimtab_flows.cli.output import show_run
from trimtab_flows.failures import announcing_failure
from trimtab_flows.prefect_server import prefect_api
from trimtab_flows.processes import own, stop_on_signals
from trimtab_flows.status import describe_version, is_up_to_date, nothing_to_do


def main(until: str | None, from_champion: bool) -> None:
    workspace = Workspace.current()
    stop_on_signals()
    with announcing_failure(workspace):
        load_settings(workspace.params)
        with own(workspace):
            version = _run(workspace, until, from_champion)
    if version:
        settings = load_settings(workspace.params)
        standing = describe_version(workspace, settings.registry.name, version)
        show_run(workspace, settings, version, standing)
    else:
        print(f"Stopped after {until}. `trimtab run` goes on from there.")


def _run(workspace: Workspace, until: str | None, from_champion: bool) -> str | None:
    stages = dvc.stage_order(workspace)
    if until is not None and until not in stages:
        raise SettingsError(f"There is no stage '{until}'. {suggest(until, stages)}")
    stages = stages[: stages.index(until) + 1] if until else stages
    version = None if until else nothing_to_do(workspace, stages, from_champion)
    is_done = is_up_to_date(workspace, stages) if until else bool(version)
    if is_done and not workspace.open_flow_run.exists():
        print("Nothing to do: every stage is up to date.")
        return version
    is_gated = not until and load_settings(workspace.params).promotion.automatic
    preload = ["trimtab.registry.challenge"] * is_gated
    with prefect_api(workspace, preload=preload):
        # Prefect reads its address when it is imported.
        from trimtab_flows.flow_runs import result_of
        from trimtab_flows.pipeline import pipeline

        return result_of(pipeline(workspace.root, stages, not until, return_state=True))
