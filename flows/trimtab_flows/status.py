"""Asks the registry about a version, without starting Prefect."""

from trimtab.registry.promotion_log import VERDICT_TAG, PromotionLog
from trimtab.settings import Settings
from trimtab.tracking.runs import flush_pending_runs
from trimtab.tracking.store import open_store
from trimtab.workspace import Workspace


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
