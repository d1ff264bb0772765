"""Registers, finds and downloads model versions. Equal folders share one version."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from trimtab.errors import DataError, SettingsError
from trimtab.models.card import ModelCard
from trimtab.registry.promotion_log import create_model
from trimtab.tracking.runs import find_producing_run
from trimtab.tracking.settings import REGISTRY_SCHEME
from trimtab.tracking.store import Store, unless_missing
from trimtab.utils.files import atomic_write
from trimtab.utils.hashing import digest, digest_path
from trimtab.utils.locks import hold_lock

NEWEST_ALIAS = "challenger"
_HASH_TAG = "trimtab.model_hash"
_WEIGHTS_TAG = "trimtab.weights_hash"
_COMPLETE_TAG = "trimtab.complete"
_DOWNLOAD_SECONDS = 3600


def registered_version(store: Store, name: str, folder: Path) -> str | None:
    """Returns the number of the fully registered version that holds this model, if any.

    Its card may be another run's, as when RL exported its warm start.
    """
    version = _find(store, name, _HASH_TAG, digest_path(folder)) or _find(
        store, name, _WEIGHTS_TAG, _hash_weights(folder)
    )
    return str(version.version) if version and _COMPLETE_TAG in version.tags else None


def register(
    store: Store, name: str, folder: Path, tags: Mapping[str, str], extras: Path | None = None
) -> str:
    """Registers a folder, and returns its version number. It is safe to repeat after a crash.

    Args:
        store: The connection to MLflow.
        name: The registered model's name.
        folder: A model folder with its card.
        tags: The new version's tags.
        extras: A folder whose files are stored beside the model's.
    """
    client, content = store.client, digest_path(folder)
    version = _find(store, name, _HASH_TAG, content)
    if version is None:
        card = ModelCard.read(folder)
        run_id = find_producing_run(store, name, card.stage, card.key)
        # The hash keeps a second model of the same run from overwriting the first.
        artifact_path = f"model/{content}"
        for part in filter(None, (folder, extras)):
            client.log_artifacts(run_id, str(part), artifact_path)
        create_model(store, name)
        source = f"{client.get_run(run_id).info.artifact_uri}/{artifact_path}"
        hashes = {_HASH_TAG: content, _WEIGHTS_TAG: _hash_weights(folder)}
        version = client.create_model_version(name, source, run_id, {**tags, **hashes})
    if _COMPLETE_TAG not in version.tags:
        client.set_registered_model_alias(name, NEWEST_ALIAS, version.version)
        client.set_model_version_tag(name, version.version, _COMPLETE_TAG, "true")
    return str(version.version)


def tag_weights(store: Store, uri: str) -> None:
    """Lets `registered_version` know the weights of a version that an earlier release made."""
    if _WEIGHTS_TAG not in (version := find_version(store, uri)).tags:
        weights = _hash_weights(download(store, uri))
        store.client.set_model_version_tag(version.name, version.version, _WEIGHTS_TAG, weights)


def uri_of(name: str, given: str) -> str:
    """Expands a version number or an alias of the model `name` to a `models:/` address."""
    if given.startswith(REGISTRY_SCHEME):
        return given
    return f"{REGISTRY_SCHEME}{name}{'/' if given.isdecimal() else '@'}{given.removeprefix('@')}"


def require_model(store: Store, name: str) -> RegisteredModel:
    """Returns the registered model, or raises a SettingsError."""
    if not (models := store.client.search_registered_models(f"name = '{name}'")):
        raise SettingsError(f"No model '{name}' is registered at {store}. `trimtab run` does that.")
    model: RegisteredModel = models[0]
    return model


def find_version(store: Store, uri: str) -> ModelVersion:
    """Returns the version at `models:/NAME/VERSION` or `models:/NAME@ALIAS`."""
    parts = re.fullmatch(r"models:/([\w.-]+)(?:/([0-9]{1,9})|@([\w-]+))", uri)
    if parts is None:
        raise SettingsError(f"'{uri}' is neither models:/NAME/VERSION nor models:/NAME@ALIAS.")
    name, number, alias = parts.groups()
    model = require_model(store, name)
    with unless_missing():
        if number := number or model.aliases.get(alias):
            return store.client.get_model_version(name, str(int(number)))
    aliases = ", ".join(f"{key} is {value}" for key, value in model.aliases.items())
    raise SettingsError(f"There is no {uri}. Of its versions, {aliases or 'none has an alias'}.")


def files_of(store: Store, version: ModelVersion) -> ArtifactRepository:
    """Returns the artifact repository that holds a version's files."""
    source = store.client.get_model_version_download_uri(version.name, version.version)
    return get_artifact_repository(source, tracking_uri=store.client.tracking_uri)


def require_files(store: Store, version: ModelVersion) -> None:
    """Raises if a version's files are gone, which MLflow's download would not report."""
    if not any(not each.is_dir for each in files_of(store, version).list_artifacts("")):
        raise DataError(f"Version {version.version} of {version.name} has lost its files.")


def download(store: Store, uri: str) -> Path:
    """Downloads the version at a `models:/` address unless it is cached, and returns its folder."""
    files = files_of(store, version := find_version(store, uri))
    folder = store.state / "downloads" / digest(files.artifact_uri)
    with hold_lock(store.state / "downloads.lock", "The downloads folder", _DOWNLOAD_SECONDS):
        if not folder.exists():
            require_files(store, version)
            with atomic_write(folder) as draft:
                draft.mkdir()
                files.download_artifacts("", str(draft))
        os.utime(folder)  # Pruning deletes the folders that were used longest ago.
    return folder


def _hash_weights(folder: Path) -> str:
    """Hashes what decides a model's replies: its weights, and how it is prompted."""
    prompt = ModelCard.read(folder).model_dump(
        mode="json", include={"prompt", "system", "tools"}, exclude_defaults=True
    )
    return digest([prompt, list(map(digest_path, sorted(folder.glob("*.safetensors"))))])


def _find(store: Store, name: str, tag: str, value: str) -> ModelVersion | None:
    query = f"name = '{name}' and tags.`{tag}` = '{value}'"
    return next(iter(store.client.search_model_versions(query)), None)
