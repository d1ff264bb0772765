import os
import shutil

import pytest

from trimtab.utils.locks import hold_lock
from workspaces import call, make_workspace


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    """Runs the pipeline once for all workers, in the first one that asks.

    The folder holds the workspace in `original`, and in `snapshot` a copy that no test opens.
    """
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "first_run"
    with hold_lock(shared / "lock", "The shared workspace", timeout=1200):
        if not (shared / "snapshot").exists():
            if (original := shared / "original").exists():
                pytest.fail("The shared `trimtab run` failed in another worker.")
            original.mkdir()
            folder = make_workspace(original / "with a space")
            (original / "output.txt").write_text(call(folder, "trimtab", "run").output)
            shutil.copytree(original, shared / "snapshot")
    return shared


@pytest.fixture(scope="session")
def trained(first_run, tmp_path_factory):
    """This worker's copy of a workspace after one `trimtab run`. Tests leave its outputs alone."""
    folder = tmp_path_factory.mktemp("pipeline")
    return shutil.copytree(first_run / "snapshot", folder, dirs_exist_ok=True) / "with a space"


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture
def restarted(copy):
    """A copy without the finished run's checkpoint, so that RL starts from its first iteration."""
    for folder in copy.glob(".trimtab/checkpoints/rl-*"):
        shutil.rmtree(folder)
    return copy
