"""Trimtab as a user installs it: outside the checkout, in a path with spaces."""

import os
import sys

import pytest

from helpers import ROOT
from workspaces import GIT, SMALL, call, changes_for

pytestmark = pytest.mark.slow
BRIEF = {"collect": {"source": "expert", "tasks": 64, "attempts": 1}}
BRIEF |= {"rl": SMALL["rl"] | {"iterations": 1}, "sft": SMALL["sft"] | {"epochs": 12}}


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Installs into an environment of its own, and gives the path of its `trimtab`."""
    home = tmp_path_factory.mktemp("install") / "my tools"
    call(ROOT, "uv", "venv", "--python", sys.executable, home)
    wheels = ["--find-links", links] if (links := os.environ.get("PIP_FIND_LINKS")) else []

    def install(source):
        options = ["--python", home / "bin/python", "--constraint", "infra/requirements.txt"]
        call(ROOT, "uv", "pip", "install", *options, *wheels, "--reinstall-package=trimtab", source)
        return home / "bin/trimtab"

    return install


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_init_and_run_work_once_installed(install, tmp_path, kind):
    if kind == "wheel":
        call(ROOT, "uv", "build", "--wheel", "--out-dir", tmp_path)
        (source,) = tmp_path.glob("*.whl")
    else:
        git = [*GIT, f"--git-dir={tmp_path}/trimtab.git", f"--work-tree={ROOT}"]
        call(tmp_path, "git", "init", "--bare", "trimtab.git")
        call(ROOT, *git, "add", "README.md", "pyproject.toml", "components", "flows")
        call(ROOT, *git, "commit", "--message", "The working tree")
        source = f"git+{(tmp_path / 'trimtab.git').as_uri()}"
    trimtab = install(source)
    apart = {"PATH": os.defpath, "PYTHONPATH": ""}
    call(tmp_path, trimtab, "init", "my agent", "--recipe", "tiny", *changes_for(**BRIEF), **apart)
    assert "/1, the champion" in call(tmp_path / "my agent", trimtab, "run", **apart).output
