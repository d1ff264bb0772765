"""Finds out from DVC and the registry what a run has to do, without starting Prefect."""

import sys

from trimtab.registry.promotion_log import VERDICT_TAG, PromotionLog
from trimtab.registry.versions import registered_version, uri_of
from trimtab.settings import Settings, dump_yaml, load_settings, parse_yaml
from trimtab.stages.context import FINGERPRINT
from trimtab.tracking.runs import flush_pending_runs
from trimtab.tracking.store import open_store
from trimtab.utils.files import read_text, write_text
from trimtab.workspace import Workspace
from trimtab_flows import dvc


def prepare_run(workspace: Workspace, stages: list[str], from_champion: bool) -> str | None:
    """Refreshes the fingerprints, and returns the model's version if a run has nothing to do.

    Only when there is nothing else to do does `from_champion` set up further training, so an
    unfinished run is always resumed first.
    """
    settings = load_settings(workspace.params)
    version = _finished_version(workspace, settings) if is_up_to_date(workspace, stages) else None
    if version and from_champion and continue_from_champion(workspace, settings):
        dvc.reproduce(workspace, FINGERPRINT)
        return None
    return version


def describe_version(workspace: Workspace, name: str, version: str) -> str:
    """Says whether a version is the champion, and if not, what its verdict is."""
    with open_store(workspace.state) as store:
        champion = PromotionLog.read(store, name).champion
        verdict = store.client.get_model_version(name, version).tags.get(VERDICT_TAG, "not judged")
    if champion == version:
        return "the champion"
    current = f"version {champion} is champion" if champion else "there is no champion"
    return f"{verdict.replace('_', ' ')} ({current})"


def flush_tracking(workspace: Workspace) -> None:
    """Sends MLflow the records that earlier runs could not send."""
    if any(workspace.state.glob("outbox/*")):
        with open_store(workspace.state) as store:
            flush_pending_runs(store)


def is_up_to_date(workspace: Workspace, stages: list[str]) -> bool:
    """Refreshes the fingerprints, and returns whether the stages are up to date and pushed."""
    flush_tracking(workspace)
    dvc.reproduce(workspace, FINGERPRINT)
    return not dvc.stale_stages(workspace, stages) and not dvc.needs_push(workspace)


def _finished_version(workspace: Workspace, settings: Settings) -> str | None:
    """Returns the version of `models/rl`, if it is registered and does not wait for the gate."""
    with open_store(workspace.state) as store:
        version = registered_version(store, settings.registry.name, workspace.model("rl"))
    return None if version is None or needs_gate(workspace, settings, version) else version


def needs_gate(workspace: Workspace, settings: Settings, version: str) -> bool:
    """Returns whether a run should put this version through the gate."""
    is_judged = has_verdict(workspace, settings.registry.name, version)
    return settings.promotion.automatic and not is_judged


def has_verdict(workspace: Workspace, name: str, version: str) -> bool:
    """Returns whether the gate or a person has decided about a version."""
    with open_store(workspace.state) as store:
        PromotionLog.read(store, name)  # This finishes a promotion that a crash cut short.
        return VERDICT_TAG in store.client.get_model_version(name, version).tags


def is_champion(workspace: Workspace, name: str, version: str) -> bool:
    """Returns whether a version is the champion."""
    with open_store(workspace.state) as store:
        return PromotionLog.read(store, name).champion == version


def continue_from_champion(workspace: Workspace, settings: Settings) -> bool:
    """Makes the champion the warm start, on new training tasks. Returns False without a champion.

    The change is written to `params.yaml`, so that the run can be reproduced.
    """
    name, draw = settings.registry.name, settings.tasks.draw + 1
    with open_store(workspace.state) as store:
        if (champion := PromotionLog.read(store, name).champion) is None:
            return False
    params = parse_yaml(read_text(workspace.params), workspace.params.name, kind="rt")
    params["model"]["warm_start"] = start = uri_of(name, champion)
    params["tasks"] = params["tasks"] or {}
    params["tasks"]["draw"] = draw
    write_text(workspace.params, dump_yaml(params))
    print(f"Continuing from {start}, on draw {draw} of the training tasks.", file=sys.stderr)
    return True
