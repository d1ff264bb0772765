"""The gate, pruning and restoring, in a workspace with the embedded services."""

import base64
import gzip
import json
import os
import re
import shutil
from contextlib import chdir

import pytest

from servers import completion, serving
from trimtab.build import Builder
from trimtab.datasets.tasks import extra_held_out_tasks, split_tasks
from trimtab.errors import DataError
from trimtab.evaluation.sequential import Look
from trimtab.models.card import ModelCard
from trimtab.registry.gate import run_gate
from trimtab.registry.gate_evaluation import GateEvaluation
from trimtab.registry.pruning import prune_folders, prune_versions
from trimtab.registry.versions import register
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.tracking.settings import RetentionSettings
from trimtab.tracking.store import open_store
from trimtab.utils.hashing import digest_path
from trimtab.workspace import Workspace
from trimtab_flows.cli import main
from workspaces import NAME, champion_of, edit, mlflow_of, read, run_stages


@pytest.fixture
def trimtab(copy, capsys):
    """A command in this process, which has PyTorch loaded already."""

    def run(*words, code=0):
        with chdir(copy):
            assert main(list(words)) == code, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


def register_warm_start(folder, tmp_path, **tags):
    model = shutil.copytree(folder / "models/sft", tmp_path / "weaker")
    ModelCard.read(model).model_copy(update={"key": tmp_path.name}).write(model)
    with open_store(folder / ".trimtab") as store:
        return register(store, NAME, model, tags)


def test_refusing_forcing_rolling_back_and_winning_the_place_back(
    copy, trimtab, tmp_path, monkeypatch
):
    client, weaker = mlflow_of(copy), register_warm_start(copy, tmp_path)
    with serving(lambda _: {}) as hook:
        monkeypatch.setenv("TRIMTAB_WEBHOOK_URL", hook.url)
        assert "Version 2 is refused. Version 1 stays" in trimtab("promote", code=1)
        tags = client.get_model_version(NAME, weaker).tags
        assert (tags["gate.verdict"], tags["gate.against"]) == ("refused", "1")
        assert float(tags["gate.gain"]) < 0
        assert "does not show a gain" in tags["gate.reasons"]

        assert "needs a --reason" in trimtab("promote", "--force", "--reason", " ", code=1)
        assert champion_of(client) == 1
        trimtab("promote", weaker, "--force", "--reason", "It is cheaper.")
        assert client.get_model_version(NAME, weaker).tags["gate.reasons"] == "It is cheaper."
        assert champion_of(client) == 2
        assert "champion already" in trimtab("promote")

        trimtab("rollback")
        assert champion_of(client) == 1
        trimtab("promote", weaker, "--force", "--reason", "Again.")
        assert "in place of version 2" in trimtab("promote", "1")
    events = [request.body["event"] for request in hook.requests]
    assert events == ["refusal", "promotion", "rollback", "promotion", "promotion"]
    assert tags["gate.tasks_hash"] != client.get_model_version(NAME, "1").tags["gate.tasks_hash"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["promote", "9"], "There is no models:/test-agent/9"),
        (["promote", "best"], "champion is 1"),
        (["promote", "models:/other/1"], "No model 'other'"),
        (["promote", "1'2"], "is neither"),
        (["promote", "--reason", " "], "needs a --reason"),
        (["rollback"], "no earlier champion"),
        (["restore", "1", "data"], "already exists"),
        (["serve", "models/rl", "--follow", "5"], "--follow takes"),
        (["serve", "--vllm", "no-such-program"], "no program 'no-such-program'"),
        (["evaluate", "gpt", "--endpoint", "nowhere"], "endpoints.nowhere.url"),
        (["schedule", "--cron", "* * * * *", "--timezone", "Mars"], "not 'Mars'"),
    ],
)
def test_bad_requests_say_what_is_wrong(trimtab, monkeypatch, words, said):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert said in trimtab(*words, code=1)


def test_the_child_of_a_rolled_back_model_is_not_promoted_unattended(copy, trimtab, tmp_path):
    weaker = register_warm_start(copy, tmp_path)
    trimtab("promote", weaker, "--force", "--reason", "A test.")
    trimtab("promote", "1", "--force", "--reason", "A test.")
    ModelCard.read(model := copy / "models/rl").model_copy(update={"key": "child"}).write(model)
    context = Context("evaluate", Workspace(copy), load_settings(copy / "params.yaml"))
    with open_store(copy / ".trimtab") as store:
        child = register(store, NAME, model, {"warm_start": f"models:/{NAME}/1"})
        trimtab("rollback")
        (reason,) = run_gate(context, store, child, unattended=True).reasons
    assert "which was rolled back" in reason
    assert "in place of version 2" in trimtab("promote", child)


def test_the_gate_adds_tasks_and_then_episodes_and_plays_none_twice(copy, tmp_path, monkeypatch):
    weaker, calls, evaluate = register_warm_start(copy, tmp_path), [], Builder.evaluate

    def spy(build, policy, tasks, name):
        settings = build.settings
        calls.append(([task.id for task in tasks], settings.seed, settings.evaluate))
        return evaluate(build, policy, tasks, name)

    monkeypatch.setattr(Builder, "evaluate", spy)
    context = Context("evaluate", Workspace(copy), load_settings(copy / "params.yaml"))
    with open_store(copy / ".trimtab") as store:
        gate = GateEvaluation(context, store, weaker)
        gate.tasks = gate.tasks[:20]
        looks = [Look(10), Look(20), Look(20, 3)]
        cards = [gate._scorecard(weaker, looks[:count]) for count in (1, 2, 3, 3)]
    (first, _, _), (second, seed, once), (again, other_seed, twice) = calls
    assert first + second == again == list(cards[-1].by_task)
    assert (once.episodes_per_task, twice.episodes_per_task) == (1, 2)
    assert seed != other_seed
    assert {round(3 * rate, 9) for rate in cards[-1].by_task.values()} > {0, 3}


def test_the_gate_holds_a_score_limits_and_regression_tasks(copy, trimtab, tmp_path):
    trimtab("promote", register_warm_start(copy, tmp_path), "--force", "--reason", "A test.")
    edit(copy, "promotion", metric="score", max_mean_tokens=2, regression_tasks=[404])
    assert "no task has the id 404" in trimtab("promote", "1", code=1)

    context = Context("evaluate", Workspace(copy), load_settings(copy / "params.yaml"))
    edit(copy, "promotion", regression_tasks=[task.id for task in context.tasks("train")[:4]])
    edit(copy, "rollout", max_turns=1)
    said = trimtab("promote", "1", code=1)
    assert "of 4 regression tasks" in said
    assert "above the limit of 2" in said
    assert mlflow_of(copy).get_model_version(NAME, "1").tags["gate.metric"] == "score"


def test_pruning_spares_what_is_or_was_in_use(copy):
    edit(copy, "retention", refused_versions=1)
    with open_store(copy / ".trimtab") as store:
        for number in range(2, 8):
            (files := copy / f"files-{number}").mkdir()
            (files / "config.json").touch()
            tags = {"gate.verdict": "refused", "dvc.models/rl": str(number)} if number > 2 else {}
            store.client.create_model_version(NAME, files.as_uri(), tags=tags)
        store.client.set_model_version_tag(NAME, "1", "gate.verdict", "refused")
        store.client.set_registered_model_alias(NAME, "favourite", "3")
        store.client.create_registered_model("other")
        store.client.create_model_version(
            "other", "file:///x", tags={"base_model": f"models:/{NAME}/4"}
        )
        asked = []
        gone = prune_versions(
            store, load_settings(copy / "params.yaml"), lambda *sets: asked.extend(sets)
        )
    assert gone == ["6", "5"]
    assert sorted(path.parent.name[-1] for path in copy.glob("files-*/*")) == list("2347")
    assert asked[0] == {"5", "6"}
    assert asked[1] > {"3", "4", "7"}


def test_one_command_restores_a_versions_data_and_settings(copy, trimtab, trained, tmp_path):
    edit(copy, "rl", iterations=3)
    for folder in ("data", "models"):
        shutil.rmtree(copy / folder)
    trimtab("restore", "champion", str(target := tmp_path / "as it was"))
    for path in ("params.yaml", "dvc.lock", "data", "models", "reports/evaluation.json"):
        assert digest_path(target / path) == digest_path(trained / path), path

    shutil.rmtree(copy / ".dvc/cache")
    assert "there is no remote" in trimtab("restore", "1", str(tmp_path / "lost"), code=1)
    assert not (tmp_path / "lost").exists()


def test_draws_are_fresh_stay_on_their_side_and_wrap_round(trained):
    settings = load_settings(trained / "params.yaml")
    env = Context("tasks", Workspace(trained), settings).build.make_env()
    sizes = settings.tasks.model_copy(update={"train": 50, "validation": 5, "test": 10})
    first, second = (split_tasks(env, sizes.model_copy(update={"draw": n})) for n in (0, 1))
    gates = [extra_held_out_tasks(env, sizes, "test", draw, 20) for draw in (0, 1)]
    assert first["test"] == second["test"]
    lists = [*first.values(), second["train"], *gates]
    assert len({task.id for each in lists for task in each}) == 50 + 5 + 10 + 50 + 20 + 20
    everything = {task.id for task in extra_held_out_tasks(env, sizes, "test", 0, 10**6)}
    late = {task.id for task in extra_held_out_tasks(env, sizes, "test", 10**4, 20)}
    assert len(late) == 20
    assert late | {task.id for task in gates[0] + gates[1]} < everything


def test_only_the_newest_unfinished_runs_and_downloads_are_kept(tmp_path):
    state = (workspace := Workspace(tmp_path)).state
    names = [f"{kind}{n}" for kind in ("checkpoints/rl-", "downloads/") for n in (4, 3, 2, 1)]
    for age, name in enumerate(["checkpoints/sft-9", *names]):
        (state / name).mkdir(parents=True)
        os.utime(state / name, (age, age))
    prune_folders(workspace, RetentionSettings())
    assert {path.name for path in state.glob("*/*")} == {"sft-9", "rl-2", "rl-1", "3", "2", "1"}


def test_a_switch_keeps_episode_text_out_of_mlflow_and_the_reports(copy, trimtab):
    def quoting():
        places = [copy / "reports", copy / ".trimtab"]
        files = (file for place in places for file in place.rglob("*") if file.is_file())
        said = (b"</action>", b"&lt;/action&gt;")
        others = [file for file in files if "checkpoints" not in file.parts]
        return {file.name for file in others if any(each in contents(file) for each in said)}

    def contents(file):
        chunks = re.findall(rb'class="chunk">(.*?)<', raw := file.read_bytes())
        return b"".join([raw, *(gzip.decompress(base64.b64decode(each)) for each in chunks)])

    assert {"index.html", "episodes.jsonl", "demonstrations.txt", "mlflow.db"} <= quoting()
    (copy / ".trimtab/mlflow.db").unlink()  # The setting does not clean earlier runs.
    for name in ("artifacts", "downloads"):
        shutil.rmtree(copy / ".trimtab" / name)
    edit(copy, "registry", name="private")
    edit(copy, "tracking", episode_text=False)
    edit(copy, "rl", iterations=1)
    edit(copy, "sft", epochs=3)
    edit(copy, "validate_rollouts", min_valid_format=0)
    run_stages(copy, "sft", "validate_rollouts", "rl", "evaluate")
    edit(copy, "rollout", max_reply_tokens=4)
    with pytest.raises(DataError, match="reply_length") as failure:
        run_stages(copy, "validate_demos")
    assert "action>" not in str(failure.value)
    assert quoting() == set()


def test_a_hosted_model_is_scored_on_the_same_tasks_and_no_answer_is_reused(copy, trimtab):
    with serving(lambda _: completion("<action>down</action>", reasoning="Why not.")) as server:
        edit(copy, "endpoints", hosted={"url": server.url})
        words = ["evaluate", "big", "--endpoint", "hosted", "--option", "temperature=null"]
        scored = json.JSONDecoder().raw_decode(trimtab(*words, "--json"))[0]
        asked = len(server.requests)
        trimtab(*words)
    assert len(server.requests) == 2 * asked == 2 * round(scored["turns"] * scored["tasks"])
    assert server.requests[0].body.keys() == {"model", "messages", "seed"}
    assert scored["tasks"] == read(copy / "reports/evaluation.json")["rl"]["tasks"]
    assert 0 < scored["success"] < 0.5 < scored["valid_format"]
