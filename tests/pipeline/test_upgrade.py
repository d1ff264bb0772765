"""A workspace of the first release goes on under this code, with nothing redone."""

import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import mlflow
import pytest

import trimtab
from helpers import ROOT
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.stages.reruns import explain_unused_checkpoints
from trimtab.stages.runner import run_if_stale
from trimtab.workspace import Workspace
from workspaces import (
    NAME,
    STAGES,
    call,
    call_here,
    edit,
    make_workspace,
    mlflow_of,
    outputs,
    refusal_here,
    runs_of,
)

pytestmark = pytest.mark.slow

RELEASE = "3cb14b1"
SETTINGS = {
    "model": {"name": "scratch", "scratch": {"layers": 1, "width": 32}},
    "env": {"name": "lake.py:Lake", "size": 3},
    "tasks": {"train": 16, "validation": 4, "test": 4},
    "collect": {"source": "expert", "tasks": 8},
    "validate_demos": {"min_episodes": 1},
    "sft": {"engine": "torch", "epochs": 1},
    "validate_rollouts": {
        "groups": 2,
        "min_contrast": 0,
        "min_valid_format": 0,
        "max_truncated": 1,
    },
    "rl": {"engine": "torch", "iterations": 4, "groups": 2, "filter": {"name": "none"}},
    "promotion": {"automatic": False},
    "tracking": {},
    "checkpoints": {"time_share": 1},
}
LAKE = "from trimtab.envs.frozenlake import FrozenLake\n\nclass Lake(FrozenLake):\n    pass\n"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Holds `finished`, which has been moved since, and `killed`, which died halfway through RL."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE, "components"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"This clone lacks the first release's commit, {RELEASE}.")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    (made := folder / "made").mkdir()
    (made / "lake.py").write_text(LAKE)
    make_workspace(made, **SETTINGS)
    shutil.copyfile(folder / "components/trimtab/stages/pipeline.yaml", made / "dvc.yaml")
    script = Path(__file__).with_name("first_release_run.py")
    variables = {"PYTHONPATH": str(folder / "components"), "OMP_NUM_THREADS": "1"}
    call(folder, sys.executable, "-P", script, made, folder / "killed", **variables)
    made.rename(folder / "finished")
    return folder


@pytest.fixture
def finished(released, tmp_path):
    return shutil.copytree(released / "finished", tmp_path / "finished")


@pytest.fixture
def killed(released, tmp_path):
    return shutil.copytree(released / "killed", tmp_path / "killed")


def context_of(folder, stage, **options):
    return Context(stage, Workspace(folder), load_settings(folder / "params.yaml"), **options)


def test_a_finished_workspace_is_up_to_date_and_its_version_loads(finished, released, monkeypatch):
    before = outputs(finished)
    with chdir(finished):
        assert not any(run_if_stale(context_of(finished, s, in_pipeline=False)) for s in STAGES)
        assert trimtab.Agent.load(f"models:/{NAME}/1").play().turns
    assert call(finished, "dvc", "repro").output.count("didn't change, skipping") == len(STAGES)
    assert "Nothing to do" in call(finished, "trimtab", "run").output
    assert outputs(finished) == before

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{finished / '.trimtab/mlflow.db'}")
    assert len(mlflow.pyfunc.load_model(f"models:/{NAME}/1").predict(["S F G"])) == 1
    assert not (released / "made").exists()


@pytest.mark.parametrize("command", ["trimtab run --until rl", "dvc repro rl"])
def test_a_killed_run_resumes_from_its_checkpoint(killed, released, command):
    rewritten = (".gitignore", "reports/rl.jsonl")
    before = {path: time for path, time in outputs(killed).items() if not path.endswith(rewritten)}
    output = call(killed, *command.split(), OMP_NUM_THREADS="1").output
    assert "Rerunning rl: its last run was interrupted or failed." in output
    assert "Resuming RL after iteration 2." in output
    assert before.items() <= outputs(killed).items()
    for file in ("model.safetensors", "trimtab.json"):
        unbroken = released / "finished/models/rl" / file
        assert (killed / "models/rl" / file).read_bytes() == unbroken.read_bytes()
    assert [run.info.status for run in runs_of(mlflow_of(killed), "rl")] == ["FINISHED"]


def test_episodes_are_stored_by_evaluating_again_and_nothing_is_trained(finished):
    models = outputs(finished)["models/rl/model.safetensors"]
    command = refusal_here(finished, "episodes").split("`")[1]
    call(finished, *command.split())
    assert len(call_here(finished, "episodes", "--json").stdout.splitlines()) == 4
    assert "No group of iteration 1" in refusal_here(finished, "episodes", "--iteration", "1")
    assert call(finished, "dvc", "repro").output.count("didn't change, skipping") == len(STAGES)
    assert outputs(finished)["models/rl/model.safetensors"] == models


def test_the_first_rerun_after_the_upgrade_names_its_cause(finished):
    edit(finished, "tasks", train=17)
    (finished / "lake.py").write_text(f"{LAKE}# edited\n")
    output = call(finished, "dvc", "repro", "tasks").output
    assert "tasks.train: 16 -> 17" in output
    assert "lake.py changed" in output
    assert "it was forced" in call(finished, "dvc", "repro", "-f", "-s", "tasks").output


def test_an_unused_checkpoint_of_the_first_release_is_explained(killed):
    edit(killed, "rl", iterations=5)
    with chdir(killed):
        (said,) = explain_unused_checkpoints(context_of(killed, "rl"))
    assert "rl.iterations: 4 -> 5" in said
