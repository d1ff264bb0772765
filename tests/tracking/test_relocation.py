"""A moved or copied workspace uses its own artifacts, and never those at the old place."""

import shutil

import pytest

from helpers import PROMPT
from trimtab.errors import SettingsError
from trimtab.models.card import ModelCard
from trimtab.registry.versions import download, files_of, find_version, register
from trimtab.tracking.store import open_store
from trimtab.utils.hashing import digest_path


def register_one(state, key):
    folder = state.parent / key
    ModelCard(prompt=PROMPT, stage="rl", key=key, settings={}, inputs={}).write(folder)
    with open_store(state) as store:
        return register(store, "agent", folder, {})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    state = tmp_path_factory.mktemp("registry") / "100% a space/.trimtab"
    register_one(state, "first")
    return state


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_copy_writes_and_deletes_only_its_own_files(original, tmp_path, monkeypatch, by_variable):
    before, copy = digest_path(original), shutil.copytree(original, tmp_path / ".trimtab")
    if by_variable:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{copy / 'mlflow.db'}")
    assert register_one(copy, "second") == "2"
    with open_store(copy) as store:
        files_of(store, find_version(store, "models:/agent/1")).delete_artifacts()
    assert digest_path(original) == before
    assert len(list(copy.glob("artifacts/**/trimtab.json"))) == 1


def test_files_that_the_first_release_left_in_the_original_are_fetched(original, tmp_path, capsys):
    shutil.copy(original / "mlflow.db", tmp_path)
    with open_store(tmp_path) as store:
        assert ModelCard.read(download(store, "models:/agent/1")).key == "first"
    assert list(tmp_path.glob("artifacts/**/trimtab.json"))
    assert f"MLflow files from {original / 'artifacts'}" in capsys.readouterr().err


def test_a_copy_is_refused_if_a_shared_database_points_at_the_original(
    original, tmp_path, monkeypatch
):
    shared = shutil.copy(original / "mlflow.db", tmp_path / "team.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shared}")
    copy = shutil.copytree(original, tmp_path / "copy/.trimtab")
    with pytest.raises(SettingsError, match="was moved or copied"):
        register_one(copy, "second")
    with open_store(tmp_path / "unrelated/.trimtab") as store:
        assert store.experiment_id("agent")
