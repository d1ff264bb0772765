"""Deletes old checkpoints, downloads and refused versions, so that nightly runs fit the disk."""

from collections.abc import Callable, Iterable
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from trimtab.registry.lineage import WARM_START_TAG
from trimtab.registry.promotion_log import REFUSED, VERDICT_TAG, PromotionLog
from trimtab.registry.versions import files_of, uri_of
from trimtab.settings import Settings
from trimtab.stages.context import Attempt, stage_names
from trimtab.tracking.settings import RetentionSettings
from trimtab.tracking.store import Store
from trimtab.utils.files import remove
from trimtab.workspace import Workspace

Uncache = Callable[[set[str], set[str]], None]
"""Deletes from DVC's cache. It takes the hashes to delete, and those to keep."""


def prune_folders(workspace: Workspace, retention: RetentionSettings) -> None:
    """Deletes all but the newest checkpoint folders of each stage, and old downloads."""
    for stage in stage_names():
        retired = {each.folder for each in Attempt.all(workspace, stage) if each.retired}
        folders = set(workspace.state.glob(f"checkpoints/{stage}-*")) - retired
        _keep_newest(folders, retention.unfinished_runs)
    prune_downloads(workspace, retention)


def prune_downloads(workspace: Workspace, retention: RetentionSettings) -> None:
    """Deletes the downloaded versions that were used longest ago."""
    _keep_newest(workspace.state.glob("downloads/[!.]*"), retention.downloads)


def prune_versions(store: Store, settings: Settings, uncache: Uncache) -> list[str]:
    """Deletes the older refused versions with their data, and returns their numbers."""
    name, keep = settings.registry.name, settings.retention.refused_versions
    if keep is None:
        return []
    versions = store.client.search_model_versions(f"name = '{name}'")
    versions.sort(key=lambda each: -int(each.version))
    in_use = _in_use(store, settings)
    refused = [each for each in versions if each.tags.get(VERDICT_TAG) == REFUSED]
    old = {uri_of(name, str(each.version)): each for each in refused[keep:]}
    unused = [
        each for uri, each in old.items() if uri not in in_use and not _has_descendants(store, uri)
    ]
    if unused:
        uncache(_dvc_hashes(unused), _dvc_hashes(each for each in versions if each not in unused))
    return [str(each.version) for each in unused if _delete(store, each)]


def _in_use(store: Store, settings: Settings) -> set[str]:
    """Returns the versions that have an alias, were champion, or that the settings name."""
    name = settings.registry.name
    aliased = store.client.get_registered_model(name).aliases.values()
    champions = [change.champion for change in PromotionLog.read(store, name).changes]
    named = (uri_of(name, str(number)) for number in (*aliased, *champions))
    return {*named, *settings.model.sources.values()}


def _has_descendants(store: Store, uri: str) -> bool:
    """Says whether a version of any registered model was trained from this one."""
    queries = (f"tags.`{tag}` = '{uri}'" for tag in ("base_model", WARM_START_TAG))
    return any(store.client.search_model_versions(query, max_results=1) for query in queries)


def _dvc_hashes(versions: Iterable[ModelVersion]) -> set[str]:
    return {md5 for each in versions for tag, md5 in each.tags.items() if tag.startswith("dvc.")}


def _delete(store: Store, version: ModelVersion) -> bool:
    """Deletes the files first, so that a crash leaves the version listed for the next try."""
    now = store.client.get_model_version(version.name, version.version)
    if now.tags.get(VERDICT_TAG) != REFUSED:  # Somebody is promoting it by hand.
        return False
    files_of(store, version).delete_artifacts()
    store.client.delete_model_version(version.name, version.version)
    return True


def _keep_newest(folders: Iterable[Path], count: int) -> None:
    for folder in sorted(folders, key=lambda each: -each.stat().st_mtime_ns)[count:]:
        remove(folder)
