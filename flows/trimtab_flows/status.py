"""Whether a run has anything to do. DVC and the registry tell in seconds, without Prefect."""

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


def nothing_to_do(workspace: Workspace, stages: list[str], from_champion: bool) -> str | None:
    """The version of the workspace's model, if a run would change nothing.

    Only then does `from_champion` set the next task, so an unfinished run is always resumed.
    """
    settings = load_settings(workspace.params)
    version = _finished_version(workspace, settings) if is_up_to_date(workspace, stages) else None
    if version and from_champion and continue_from_champion(workspace, settings):
        dvc.reproduce(workspace, FINGERPRINT)
        return None
    return version


def describe_version(workspace: Workspace, name: str, version: str) -> str:
    with open_store(workspace.state) as store:
        champion = PromotionLog.read(store, name).champion
        verdict = store.client.get_model_version(name, version).tags.get(VERDICT_TAG, "not judged")
    if champion == version:
        return "the champion"
    ruler = f"version {champion} is champion" if champion else "there is no champion"
    return f"{verdict.replace('_', ' ')} ({ruler})"


def settle_tracking(workspace: Workspace) -> None:
    if any(workspace.state.glob("outbox/*")):
        with open_store(workspace.state) as store:
            flush_pending_runs(store)


def is_up_to_date(workspace: Workspace, stages: list[str]) -> bool:
    settle_tracking(workspace)
    dvc.reproduce(workspace, FINGERPRINT)
    return not dvc.stale_stages(workspace) & set(stages) and not dvc.awaits_push(workspace)


def _finished_version(workspace: Workspace, settings: Settings) -> str | None:
    """The version of the workspace's model, if it is registered and the gate is done with it."""
    with open_store(workspace.state) as store:
        version = registered_version(store, settings.registry.name, workspace.model("rl"))
    return None if version is None or awaits_gate(workspace, settings, version) else version


def awaits_gate(workspace: Workspace, settings: Settings, version: str) -> bool:
    name = settings.registry.name
    with open_store(workspace.state) as store:
        PromotionLog.read(store, name)  # A promotion that a crash cut short has no verdict yet.
        is_judged = VERDICT_TAG in store.client.get_model_version(name, version).tags
    return settings.promotion.automatic and not is_judged


def continue_from_champion(workspace: Workspace, settings: Settings) -> bool:
    """In `params.yaml`, so that the run can be reproduced. False if there is no champion."""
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
