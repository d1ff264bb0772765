import shutil

import pytest

from trimtab.registry.promotion_log import create_model
from trimtab.tracking.store import open_store


@pytest.fixture(scope="session")
def _registry(tmp_path_factory):
    with open_store(state := tmp_path_factory.mktemp("registry")) as store:
        create_model(store, "agent")
        (files := state / "files").mkdir()
        (files / "config.json").touch()
        for _ in range(9):
            store.client.create_model_version("agent", files.as_uri())
    return state / "mlflow.db"


@pytest.fixture
def connect(_registry, tmp_path):
    """Gives a new client of a registry with nine versions of `agent`."""
    shutil.copy(_registry, tmp_path)

    def connect():
        with open_store(tmp_path) as store:
            return store

    return connect
