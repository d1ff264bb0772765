"""`trimtab status` and `trimtab compare`, on a trained workspace."""

import json
import os
import re
from contextlib import chdir

import pytest
from dvc.repo import lock_repo

from trimtab.callbacks import Callback
from trimtab.registry.promotion import force, roll_back
from trimtab.registry.versions import register
from trimtab.stages.runner import run_stage
from trimtab.tracking.store import open_store
from trimtab.workspace import Workspace
from trimtab_flows import tasks
from trimtab_flows.dvc_repro import open_repo
from trimtab_flows.locking import lock_workspace
from workspaces import NAME, STAGES, call_here, edit, make_workspace, outputs, read, refusal_here


def stages_in(folder):
    said = call_here(folder, "status").stdout
    return dict(re.findall(r"^(?:Stages| {6}) {8}(\w+)  +(.*)", said, re.MULTILINE))


def test_the_status_of_a_new_workspace_makes_no_database(tmp_path):
    folder = make_workspace(tmp_path / "new")
    assert stages_in(folder) == dict.fromkeys(STAGES, "not run yet")
    assert "No version is registered yet." in call_here(folder, "status").stdout
    assert not (folder / ".trimtab/mlflow.db").exists()


def test_status_names_what_changed_and_what_waits_for_it(copy):
    assert stages_in(copy) == dict.fromkeys(STAGES, "up to date")
    edit(copy, "rl", learning_rate=0.5)
    before, found = outputs(copy), stages_in(copy)
    assert found["sft"] == "up to date"
    assert found["rl"] == "out of date: rl.learning_rate: 0.001 -> 0.5"
    assert found["evaluate"] == "waiting: it reruns if the outputs of rl change"
    assert outputs(copy) == before

    (copy / "models/sft/notes.txt").write_text("Mine.")
    (copy / "reports/index.html").unlink()
    edit(copy, "collect", source="logs", logs="gone.jsonl")
    with (copy / "dvc.yaml").open("a") as file:
        file.write("  export:\n    cmd: touch out\n    outs: [out]\n")
    found = stages_in(copy)
    assert "gone.jsonl" in found["collect"]
    assert "its output models/sft was edited" in found["sft"]
    assert "it lacks reports/index.html" in found["evaluate"]
    assert found["export"] == "not run yet"


def test_status_follows_a_running_stage_and_then_says_that_it_was_interrupted(copy, monkeypatch):
    monkeypatch.setattr("trimtab.progress_file._SECONDS_BETWEEN_WRITES", 0)
    workspace, said = Workspace(copy), []

    class Watcher(Callback):
        def on_progress(self, label, done, total, note=""):
            if done == 2:
                said.append(call_here(copy, "status").stdout)
                raise KeyboardInterrupt

    edit(copy, "sft", epochs=7)
    with (
        chdir(copy),
        lock_workspace(workspace),
        open_repo(workspace) as repo,
        lock_repo(repo),
        pytest.raises(KeyboardInterrupt),
    ):
        run_stage("sft", workspace, Watcher())
    assert f"Process {os.getpid()} is running sft." in said[0]
    assert re.search(r"sft 1/\d+, about [\d:]+ left, loss", said[0])
    assert re.search(r"sft +running\n +validate_rollouts +waiting", said[0])
    assert "Nothing is running." in call_here(copy, "status").stdout
    assert "interrupted or failed; sft.epochs: 6 -> 7" in stages_in(copy)["sft"]


def test_status_follows_the_gate(copy):
    with tasks._step(copy, "gate") as step:
        step.callback.on_progress("evaluate version 2, look 1", 0, 128)
        said = call_here(copy, "status").stdout
    assert re.search(r"is running gate.\n +evaluate version 2, look 1 0/128, updated", said)


def test_status_shows_the_champion_and_the_latest_verdict(copy):
    with open_store(copy / ".trimtab") as store:
        register(store, NAME, copy / "models/sft", {})
        said = call_here(copy, "status").stdout
        assert "Version 2 has not been judged yet." in said
        assert "Version 1 was promoted on 20" in said
        force(store, NAME, "2", "It is cheaper.")
        force(store, NAME, "1", "It was not.")
        assert "Version 1 was forced" in call_here(copy, "status").stdout
        roll_back(store, NAME, "It swears.")
    said = call_here(copy, "status").stdout
    assert f"Champion      models:/{NAME}/2\n" in said
    assert re.search("Version 1 was rolled back on .* UTC. It swears.", said)


def test_compare_pairs_a_folder_with_a_version_as_the_evaluate_stage_did(copy):
    found = json.loads(call_here(copy, "compare", "models/sft", "champion", "--json").stdout)
    expected = read(copy / "reports/evaluation.json")["rl_vs_sft"]
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    gains = [task["b"] - task["a"] for task in found["by_task"]]
    assert sum(gains) / found["b"]["tasks"] == pytest.approx(found["difference"])

    said = call_here(copy, "compare", "1", "models/sft").stdout
    assert f"interval: {-100 * found['difference']:+.1f} points" in said
    assert f"A does better on {sum(gain > 0 for gain in gains)}:" in said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["1", "9"], f"There is no models:/{NAME}/9"),
        (["1", "reports"], "not a model folder"),
        (["1", "7"], "Write ./7 or"),
        (["1", "1", "--metric", "scor"], "Did you mean 'score'"),
    ],
)
def test_compare_refuses_before_it_evaluates(copy, words, said):
    (copy / "7").mkdir()
    refused = refusal_here(copy, "compare", *words)
    assert said in refused
    assert "evaluate A" not in refused
