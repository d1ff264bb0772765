"""Whether a run has anything to do. DVC and the registry tell in seconds, without Prefect."""

from trimtab.settings import Settings, load_settings
from trimtab.stages.graph import FINGERPRINT
from trimtab.tracking.registry import registered_version
from trimtab.tracking.runs import settle_runs
from trimtab.tracking.store import open_store
from trimtab.tracking.succession import VERDICT_TAG, Succession
from trimtab.workspace import Workspace
from trimtab_flows import repro, versioning
from trimtab_flows.continuing import start_from_champion


def nothing_to_do(workspace: Workspace, stages: list[str], from_champion: bool) -> str | None:
    """The version of the workspace's model, if a run would change nothing.

    Only then does `from_champion` set the next task, so an unfinished run is always resumed.
    """
    settings = load_settings(workspace.params)
    version = _finished_version(workspace, settings) if is_up_to_date(workspace, stages) else None
    if version and from_champion and start_from_champion(workspace, settings):
        repro.reproduce(workspace, FINGERPRINT)
        return None
    return version


def standing_of(workspace: Workspace, name: str, version: str) -> str:
    with open_store(workspace.state) as store:
        champion = Succession.read(store, name).champion
        verdict = store.client.get_model_version(name, version).tags.get(VERDICT_TAG, "not judged")
    if champion == version:
        return "the champion"
    ruler = f"version {champion} is champion" if champion else "there is no champion"
    return f"{verdict.replace('_', ' ')} ({ruler})"


def settle_tracking(workspace: Workspace) -> None:
    if any(workspace.state.glob("outbox/*")):
        with open_store(workspace.state) as store:
            settle_runs(store)


def is_up_to_date(workspace: Workspace, stages: list[str]) -> bool:
    settle_tracking(workspace)
    repro.reproduce(workspace, FINGERPRINT)
    return not repro.stale_stages(workspace) & set(stages) and not versioning.awaits_push(workspace)


def _finished_version(workspace: Workspace, settings: Settings) -> str | None:
    """The version of the workspace's model, if it is registered and the gate is done with it."""
    with open_store(workspace.state) as store:
        version = registered_version(store, settings.registry.name, workspace.model("rl"))
    return None if version is None or awaits_gate(workspace, settings, version) else version


def awaits_gate(workspace: Workspace, settings: Settings, version: str) -> bool:
    name = settings.registry.name
    with open_store(workspace.state) as store:
        Succession.read(store, name)  # A promotion that a crash cut short has no verdict yet.
        is_judged = VERDICT_TAG in store.client.get_model_version(name, version).tags
    return settings.promotion.automatic and not is_judged
