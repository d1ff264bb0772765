"""`trimtab run`."""

from trimtab.errors import SettingsError
from trimtab.section import suggest
from trimtab.settings import load_settings
from trimtab.stages.graph import FINGERPRINT
from trimtab.workspace import Workspace
from trimtab_flows import repro
from trimtab_flows.prefect_server import prefect_api
from trimtab_flows.processes import own, stop_on_signals
from trimtab_flows.publishing import published_version
from trimtab_flows.terminal import show_run


def main(until: str | None) -> None:
    workspace = Workspace.current()
    settings = load_settings(workspace.params)
    stop_on_signals()
    with own(workspace):
        stages = repro.stage_order(workspace)
        if until is not None and until not in stages:
            raise SettingsError(f"There is no stage '{until}'. {suggest(until, stages)}")
        stages = stages[: stages.index(until) + 1] if until else stages
        # DVC and the registry answer in seconds; Prefect takes longer to start.
        repro.reproduce(workspace, FINGERPRINT)
        up_to_date = not repro.stale_stages(workspace) & set(stages)
        version = published_version(workspace, settings) if up_to_date and not until else None
        if up_to_date and (until or version):
            print("Nothing to do: every stage is up to date.")
        else:
            with prefect_api(workspace):
                # Prefect reads its address when it is imported.
                from trimtab_flows.pipeline import pipeline

                version = pipeline(workspace.root, stages, registers=not until)
    if version:
        show_run(workspace, settings, version)
    else:
        print(f"Stopped after {until}. `trimtab run` goes on from there.")
