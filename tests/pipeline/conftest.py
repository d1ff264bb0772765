import shutil

import pytest

from workspaces import call, make_workspace


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A workspace after one unbroken `trimtab run`. Tests leave its outputs as they are."""
    folder = make_workspace(tmp_path_factory.mktemp("pipeline") / "with a space")
    (folder.parent / "output.txt").write_text(call(folder, "trimtab", "run").output)
    return folder


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")
