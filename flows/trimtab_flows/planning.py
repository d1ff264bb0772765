"""Decides what a run or a tick has to do, from DVC and the registry, without starting Prefect."""

import sys
from dataclasses import dataclass
from pathlib import Path

from trimtab.registry.promotion_log import PromotionLog
from trimtab.registry.versions import registered_version, tag_weights, uri_of
from trimtab.settings import Settings, load_settings
from trimtab.stages.context import FINGERPRINT, Context, stage_names
from trimtab.stages.reruns import changed_data
from trimtab.tracking.store import open_store
from trimtab.workspace import Workspace
from trimtab_flows import dvc
from trimtab_flows.from_champion import continue_from
from trimtab_flows.status import flush_tracking, needs_gate


@dataclass(frozen=True)
class Plan:
    """What a run has to do, after the user's stages that feed the pipeline have run."""

    stages: list[str]
    """The stages to bring up to date, in order."""
    registers: bool
    version: str | None = None
    """The version that the workspace holds, if nothing needs training."""
    note: str = ""
    """Says what the champion will learn, or why nothing needs training."""


def plan_run(workspace: Workspace, stages: list[str], registers: bool, from_champion: bool) -> Plan:
    """Refreshes the fingerprints, and finds out what is left to do.

    `from_champion` takes effect only if the last run has finished, and nothing but tasks and logs
    has changed since. So an unfinished run is resumed first, and changed settings are carried out.

    Args:
        workspace: A workspace whose lock the caller holds.
        stages: The stages that the run should bring up to date.
        registers: Whether the run goes on to register the model.
        from_champion: Whether to teach the champion what is new.
    """
    flush_tracking(workspace)
    if not stages:
        return Plan([], registers=False)
    dvc.reproduce(workspace, FINGERPRINT)
    settings, stale = load_settings(workspace.params), dvc.stale_stages(workspace, stages)
    if not registers:
        return Plan(stages if stale else [], registers)
    is_trained = stale.isdisjoint(stage_names())
    changed: set[Path] = set()
    if from_champion and not is_trained:
        changed = changed_data(Context(FINGERPRINT, workspace, settings))
    may_continue = from_champion and (is_trained or bool(changed))
    version = finished_version(workspace, settings) if is_trained or may_continue else None
    champion = _champion(workspace, settings) if version and may_continue else None
    if not version or not (is_trained or champion):
        return Plan(stages, registers)
    note = f"Nothing has changed since version {version}."
    if champion:
        has_work, note = continue_from(workspace, champion, version)
        if has_work:
            print(note, file=sys.stderr)
            dvc.reproduce(workspace, FINGERPRINT)
            return Plan(stages, registers, note=note)
        if changed.intersection(settings.env.files()):  # Such as an agent's prompt or script.
            return Plan(stages, registers)
    elif from_champion:
        note += " There is no champion to continue from."
    if stale and is_trained:  # A stage of the user's may change what a later one of ours reads.
        return Plan(stages, registers, version, note)
    users_stages = [name for name in stages if name in stale and name not in stage_names()]
    return Plan(users_stages, False, version, note)


def finished_version(workspace: Workspace, settings: Settings) -> str | None:
    """Returns the version of `models/rl`, if it is registered and does not wait for the gate."""
    with open_store(workspace.state) as store:
        version = registered_version(store, settings.registry.name, workspace.model("rl"))
    return None if version is None or needs_gate(workspace, settings, version) else version


def _champion(workspace: Workspace, settings: Settings) -> str | None:
    name = settings.registry.name
    with open_store(workspace.state) as store:
        if (version := PromotionLog.read(store, name).champion) is None:
            return None
        tag_weights(store, uri_of(name, version))
    return uri_of(name, version)
