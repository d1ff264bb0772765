import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

import trimtab  # noqa: F401  Turns telemetry off before any other library is imported.
from trimtab.callbacks import MessageList
from trimtab.utils.runtime import collect_garbage_less_often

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

# These tune the garbage collector, here and in those processes.
collect_garbage_less_often()
_paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


# The longest files start first, so that no core is idle at the end. test_run.py leads because it
# trains the workspace that many others copy, and the files next to it can start without that one.
FIRST = [
    "test_run",
    "test_kills",
    "test_vllm",
    "test_shared_services",
    "test_schedule",
    "test_install",
    "test_jobs",
    "test_drills",
    "test_zero",
    "test_serve",
    "test_training",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Orders the files for `--dist loadfile`, which gives each to the next free worker."""

    def place(item):
        if item.path.stem in FIRST:
            return FIRST.index(item.path.stem)
        return len(FIRST) + (item.path.parent.name not in ("pipeline", "stages"))

    items.sort(key=place)


def pytest_collection_finish():
    """Keeps the imported libraries out of later garbage collections, which DeepSpeed forces."""
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Uses one worker more than there are cores, since many tests wait for servers and timers."""
    return len(os.sched_getaffinity(0)) + 1


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    os.environ["TRIMTAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))


@pytest.fixture
def messages():
    """Is a callback that keeps its messages in `texts`."""
    return MessageList()
