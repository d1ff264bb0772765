"""The MLflow model registry. A model folder is registered once, however often it is offered."""

import re
from collections.abc import Mapping
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from trimtab.errors import SettingsError
from trimtab.files import atomically
from trimtab.hashing import digest, digest_path
from trimtab.policy.card import ModelCard
from trimtab.tracking.runs import run_that_made
from trimtab.tracking.store import Store

NEWEST_ALIAS = "challenger"
_HASH_TAG = "trimtab.model_hash"
_COMPLETE_TAG = "trimtab.complete"


def registered_version(store: Store, name: str, folder: Path) -> str | None:
    version = _find(store, name, digest_path(folder))
    return str(version.version) if version and _COMPLETE_TAG in version.tags else None


def register(store: Store, name: str, folder: Path, tags: Mapping[str, str]) -> str:
    """Gives the folder's version number. Each step is safe to repeat after a crash."""
    client, content = store.client, digest_path(folder)
    version = _find(store, name, content)
    if version is None:
        card = ModelCard.read(folder)
        run = run_that_made(store, name, card.stage, card.key)
        # By content, so that a second model of one run cannot overwrite the first.
        place = f"model/{content}"
        client.log_artifacts(run.id, str(folder), place)
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        source = f"{client.get_run(run.id).info.artifact_uri}/{place}"
        version = client.create_model_version(name, source, run.id, {**tags, _HASH_TAG: content})
    if _COMPLETE_TAG not in version.tags:
        client.set_registered_model_alias(name, NEWEST_ALIAS, version.version)
        client.set_model_version_tag(name, version.version, _COMPLETE_TAG, "true")
    return str(version.version)


def download(store: Store, uri: str) -> Path:
    """The folder of `models:/NAME/VERSION` or `models:/NAME@ALIAS`, kept for the next time."""
    parts = re.fullmatch(r"models:/([^/@]+)(?:/(\d+)|@(.+))", uri)
    if parts is None:
        raise SettingsError(f"'{uri}' is neither models:/NAME/VERSION nor models:/NAME@ALIAS.")
    name, number, alias = parts.groups()
    number = number or store.client.get_model_version_by_alias(name, alias).version
    source = store.client.get_model_version_download_uri(name, number)
    folder = store.state / "downloads" / digest(source)
    if not folder.exists():
        with atomically(folder) as draft:
            draft.mkdir()
            artifacts = get_artifact_repository(source, tracking_uri=store.client.tracking_uri)
            artifacts.download_artifacts("", str(draft))
    return folder


def _find(store: Store, name: str, content: str) -> ModelVersion | None:
    query = f"name = '{name}' and tags.`{_HASH_TAG}` = '{content}'"
    return next(iter(store.client.search_model_versions(query)), None)
