"""Trimtab as a user installs it: outside the checkout, in a path with spaces."""

import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from helpers import ROOT
from servers import completion, serving
from trimtab.utils.hashing import digest_path
from workspaces import GIT, call, edit, mlflow_of, read

pytestmark = pytest.mark.slow
WHEELS = ["--find-links", links] if (links := os.environ.get("PIP_FIND_LINKS")) else []


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment of its own, with Trimtab from git and only its declared dependencies."""
    folder = tmp_path_factory.mktemp("install")
    git = [*GIT, f"--git-dir={folder}/trimtab.git", f"--work-tree={ROOT}"]
    call(folder, "git", "init", "--bare", "trimtab.git")
    call(ROOT, *git, "add", "README.md", "pyproject.toml", "components", "flows")
    call(ROOT, *git, "commit", "--message", "The working tree")
    home, source = folder / "my tools", f"git+{(folder / 'trimtab.git').as_uri()}"
    call(ROOT, "uv", "venv", "--python", sys.executable, home)
    options = ["--python", home / "bin/python", "--constraint", "infra/requirements.txt"]
    call(ROOT, "uv", "pip", "install", *options, *WHEELS, source)
    reuse_bytecode(home)
    return home


def reuse_bytecode(home):
    """Saves a minute of compiling. Python uses bytecode only if it matches the installed source."""
    ours, (theirs,) = Path(sysconfig.get_path("purelib")), home.glob("lib/python*/site-packages")
    for package in list(theirs.glob("*/**/")):
        if (compiled := ours / package.relative_to(theirs) / "__pycache__").is_dir():
            with suppress(FileExistsError):
                (package / "__pycache__").symlink_to(compiled)


def contents(site_packages):
    """Returns the hashes of Trimtab's installed files, with its dependencies and its command."""
    patterns = ("trimtab/**/*", "trimtab_flows/**/*", "trimtab-*/METADATA", "trimtab-*/entry_*")
    paths = (path for pattern in patterns for path in site_packages.glob(pattern))
    files = (path for path in paths if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(site_packages)): digest_path(path) for path in files}


def test_a_wheel_installs_the_same_files_as_git(installed, tmp_path):
    """The run below therefore proves both ways of installing."""
    call(ROOT, "uv", "build", "--wheel", "--out-dir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    options = ["--python", sys.executable, "--no-deps", "--target", tmp_path / "site"]
    call(ROOT, "uv", "pip", "install", *options, wheel)
    (site_packages,) = installed.glob("lib/python*/site-packages")
    found = contents(site_packages)
    assert {"trimtab/recipes/tiny.yaml", "trimtab_flows/__main__.py"} < found.keys()
    assert contents(tmp_path / "site") == found


def customer_and_judge(request):
    role = request.body["messages"][0]["content"]
    if request.body["model"] == "judge":
        return completion(f"Score: {len(request.body['messages'][1]['content']) % 11}")
    return completion(f"Oh, {role.partition('your order is ')[2][:4]}, I believe.")


def test_the_installed_command_trains_the_support_desk_with_a_customer_and_a_judge(
    installed, tmp_path
):
    (folder := tmp_path / "my agent").mkdir()
    trimtab = partial(call, folder, installed / "bin/trimtab", PATH=os.defpath, PYTHONPATH="")
    trimtab("init", ".")
    shutil.copytree(ROOT / "examples/support_desk", folder, dirs_exist_ok=True)
    assert "expert: won 8 of 8" in trimtab("check-env").stdout
    typed = 'Your number?\nsettle {"order": "A0", "refund": true}\n'
    assert "did not win in 2 turns" in trimtab("play", typed=typed).stdout

    words = ["<tool_call>\n", "\n</tool_call>", '{"name": "', '", "arguments": {"order": "']
    edit(folder, "model", name="scratch", scratch={"layers": 2, "width": 64, "tokens": words})
    edit(folder, "env", customer_model="customer")
    edit(
        folder,
        "rewards",
        polite={"weight": 0.3, "judge": {"model": "judge", "prompt": "Polite?"}},
    )
    edit(folder, "rollout", max_prompt_tokens=2000)
    edit(folder, "sft", learning_rate=5e-3, epochs=10)
    edit(folder, "tasks", validation=4, test=8)
    edit(folder, "validate_rollouts", min_valid_format=0.5, max_truncated=0.5)
    edit(folder, "rl", iterations=1)
    edit(folder, "promotion", min_success=0)  # So small a model rarely copies an order's number.
    with serving(customer_and_judge) as server:
        edit(folder, "endpoints", judge={"url": server.url}, customer={"url": server.url})
        assert "models:/support-desk/1, the champion" in trimtab("run").output
    evaluation = read(folder / "reports/evaluation.json")
    assert evaluation["judges"]["polite"]["model"] == "judge"
    assert {"polite", "wordy", "resolved", "checked"} == set(evaluation["rl"]["rewards"])
    client = mlflow_of(folder)
    run = client.get_run(client.get_model_version("support-desk", "1").run_id)
    assert run.data.params["rewards.polite.judge.prompt"] == "Polite?"
    assert 0 < run.data.metrics["reward/polite"] < 1

    edit(folder, "endpoints", judge={"url": server.url + "/moved", "concurrency": 2})
    edit(folder, "workers", calls=3)
    assert "Nothing to do" in trimtab("run").output
