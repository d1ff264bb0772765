import pytest

from helpers import PROMPT
from trimtab.models.card import ModelCard
from trimtab.registry.versions import download, register, registered_version
from trimtab.tracking.store import open_store
from trimtab.utils.hashing import digest_path


@pytest.mark.parametrize(
    "breaking_at", ["create_registered_model", "create_model_version", "set_registered_model_alias"]
)
def test_a_registration_that_broke_off_is_finished_and_not_repeated(tmp_path, breaking_at):
    folder = tmp_path / "model"
    ModelCard(prompt=PROMPT, stage="rl", key="key", settings={}, inputs={}).write(folder)

    def cut(*_):
        raise ConnectionError

    with open_store(tmp_path) as store:
        setattr(store.client, breaking_at, cut)
        with pytest.raises(ConnectionError):
            register(store, "agent", folder, {})
    with open_store(tmp_path) as store:
        assert registered_version(store, "agent", folder) is None
        assert [register(store, "agent", folder, {}) for _ in range(2)] == ["1", "1"]
        assert registered_version(store, "agent", folder) == "1"
        assert digest_path(download(store, "models:/agent@challenger")) == digest_path(folder)
