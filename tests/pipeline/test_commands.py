"""The commands, given what users give them by mistake."""

import pandas as pd
import pytest

from trimtab.recipes import recipe_text
from trimtab.settings import load_settings
from workspaces import (
    call,
    call_here,
    commit_stages,
    edit,
    make_workspace,
    prefect_tasks,
    refusal,
    refusal_here,
)


@pytest.fixture
def fresh(tmp_path):
    return make_workspace(tmp_path / "fresh")


def test_init_changes_only_what_is_set_and_keeps_comments_and_existing_files(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    call(tmp_path, "trimtab", "init", ".", "--set", "seed=7")
    expected = recipe_text("quickstart").replace("seed: 0", "seed: 7")
    assert (tmp_path / "params.yaml").read_text() == expected
    assert (tmp_path / ".gitignore").read_text().startswith("mine\n")
    assert "analytics = false" in (tmp_path / ".dvc/config").read_text().lower()

    assert "already exists" in refusal(tmp_path, "trimtab", "init", ".", "--recipe", "tiny")
    assert (tmp_path / "params.yaml").read_text() == expected


def test_init_names_the_dataset_to_fetch(tmp_path):
    printed = call(tmp_path, "trimtab", "init", "a", "--recipe", "webshop-cpu").stdout
    assert "cd a && trimtab data fetch webshop && trimtab run" in printed


def test_init_drops_the_recipes_keys_for_another_environment(tmp_path):
    call_here(tmp_path, "init", ".", "--set", "env.boxes=2", "--set", "env.name=sokoban")
    env = load_settings(tmp_path / "params.yaml").env
    assert (env.name, env.boxes) == ("sokoban", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "tinny"], "Did you mean 'tiny'?"),
        (["--set", "rl.learning_rte=1"], "Did you mean 'learning_rate'?"),
        (["--set", "rl.group_size=1"], "rl.group_size"),
        (["--set", "env.name=chess"], "unknown environment 'chess'"),
        (["--set", "seed"], "KEY=VALUE"),
        (["--set", "seed.x=1"], "'seed' is a value"),
    ],
)
def test_init_refuses_before_it_makes_anything(tmp_path, options, message):
    assert message in refusal_here(tmp_path, "init", "new", *options)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"model": {"name": "HuggingFaceTB/no-such-model"}},
            "Unknown model 'HuggingFaceTB/no-such",
        ),
        ({"model": {"name": "./missing/folder"}}, "Unknown model './missing/folder'"),
        ({"model": {"name": ".git"}}, "has no config.json"),
        ({"env": {"name": "sokoban", "levels": "absent.xsb"}}, "Cannot read absent.xsb"),
        ({"rewards": {"mine": {"function": "absent.py:pay"}}}, "There is no file absent.py"),
    ],
)
def test_run_refuses_what_does_not_exist_before_any_stage(tmp_path, sections, message):
    folder = make_workspace(tmp_path / "new", **sections)
    output = refusal(folder, "trimtab", "run")
    assert message in output
    assert len(output.splitlines()) == 1
    assert not (folder / "data").exists()


def test_commands_say_what_is_missing(fresh):
    assert "trimtab init" in refusal(fresh.parent, "trimtab", "run")
    assert "Did you mean 'sft'?" in refusal_here(fresh, "stage", "sftt")
    assert "Did you mean 'sft'?" in refusal(fresh, "trimtab", "run", "--until", "sftt")
    assert "rl needs data/tasks/train.jsonl" in refusal_here(fresh, "stage", "rl")
    assert "no test tasks yet" in refusal_here(fresh, "evaluate", "scratch")
    assert "no task 9999" in refusal_here(fresh, "play", "--split", "test", "--task", "9999")
    (fresh / "params.yaml").write_text("model: {name: scratch}\nenv: {name: sokoban}\n")
    assert "add `tasks: {}`" in refusal(fresh, "trimtab", "run")


def test_a_person_can_play(tmp_path):
    levels = "#@$ .#\n\n"
    folder = make_workspace(tmp_path / "new", env={"name": "sokoban", "levels": "mine.xsb"})
    (folder / "mine.xsb").write_text(levels)
    assert "won in 3 turns" in call(folder, "trimtab", "play", typed="jump\nRight\nright\n").stdout
    assert "did not win" in call(folder, "trimtab", "play").stdout

    call_here(folder, "stage", "fingerprint")
    before = (folder / ".trimtab/fingerprints/tasks.json").read_text()
    (folder / "mine.xsb").write_text(levels + "#@$.#")
    call_here(folder, "stage", "fingerprint")
    assert (folder / ".trimtab/fingerprints/tasks.json").read_text() != before


def test_bad_demonstrations_stop_the_pipeline_before_sft_and_are_not_retried(copy):
    path = copy / "data/demos/episodes.parquet"
    pd.read_parquet(path).assign(reply="left, I think").to_parquet(path)
    assert "has not passed validation" in refusal_here(copy, "stage", "sft")

    call(copy, "dvc", "commit", "--force", "collect")
    output = refusal(copy, "trimtab", "run")
    assert "tags (expect_column_values_to_be_in_set)" in output
    assert "reply='left, I think'" in output
    assert f"Data Docs: {copy}/reports/validation/demos/docs/index.html" in output
    assert prefect_tasks(copy)[-1] == ("validate_demos", "Failed", 1)


@pytest.mark.slow
def test_a_registered_model_can_be_the_warm_start_and_a_run_can_stop_there(copy, trained):
    edit(copy, "model", name="models:/test-agent/1", scratch={})
    edit(copy, "collect", source="none")
    commit_stages(copy, "collect", "validate_demos")
    assert "Stopped after sft" in call(copy, "trimtab", "run", "--until", "sft").output
    warm_start = (copy / "models/sft/model.safetensors").read_bytes()
    assert warm_start == (trained / "models/rl/model.safetensors").read_bytes()
