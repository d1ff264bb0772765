import os

import pytest
from hypothesis import settings

import trimtab  # noqa: F401  Turns telemetry off before any other library is imported.

pytest_plugins = ["warm_starts"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Tests never reach the developer's own services.
for name in (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "PREFECT_API_URL",
    "TRIMTAB_WEBHOOK_URL",
):
    os.environ.pop(name, None)

# Otherwise each of the many processes that the tests start compiles Trimtab again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a fixture go to one worker, so that it is made once."""
    for item in items:
        group = "trained" if "trained" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    os.environ["TRIMTAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))
