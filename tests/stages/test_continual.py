"""A warm start learns the tasks and logs that are new to it, and knows when none are."""

import json
from dataclasses import replace
from itertools import islice

import pytest

import trimtab
from picture_helpers import plain
from trimtab.datasets.replay import hash_demo, hash_task
from trimtab.datasets.storage import read_episodes
from trimtab.datasets.tasks import read_tasks
from trimtab.envs.frozenlake import FrozenLake
from trimtab.models.card import TrainedOn
from trimtab.registry.versions import register, registered_version
from trimtab.stages.context import Context
from trimtab.stages.continual import look_for_new_data
from trimtab.stages.reruns import changed_data
from trimtab.tracking.store import open_store
from trimtab.workspace import Workspace
from workspaces import read

pytestmark = pytest.mark.slow
LAKES = FrozenLake(FrozenLake.Settings(name="frozenlake"))
TASKS = list({task.id: task for task in islice(LAKES.tasks(), 200)}.values())


def write_data(folder, tasks, logs, failed_logs=0):
    splits = ["test", "validation"] * 2 + ["train"] * tasks
    records = [task.data | {"split": split} for task, split in zip(TASKS, splits, strict=False)]
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, records)))
    reply = {"role": "assistant", "content": "<action>up</action>"}
    records = [
        {"messages": [{"role": "user", "content": f"S F G {n}"}, reply], "success": n < logs}
        for n in range(logs + failed_logs)
    ]
    (folder / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))


def settings_of(folder, warm_start=None, **sections):
    return trimtab.Settings.model_validate(
        {
            "model": {"name": "scratch", "scratch": {"layers": 1}, "warm_start": warm_start},
            "env": {"name": "frozenlake", "tasks": folder / "tasks.jsonl"},
            "prompt": {"history": 0, "system": "Lake", "thinking": False},
            "rollout": {"max_turns": 2, "max_reply_tokens": 8},
            "collect": {"source": "logs", "logs": folder / "logs.jsonl"},
            "sft": {"engine": "torch", "learning_rate": 1e-3},
            "validate_rollouts": {"min_valid_format": 0, "min_contrast": 0, "max_truncated": 1},
            "rl": {"engine": "torch", "iterations": 1, "groups": 16, "group_size": 2},
            "continual": {"enabled": True},
        }
        | sections
    )


def context_of(folder, run, *arguments, **sections):
    settings = settings_of(folder, *arguments, **sections)
    return Context("tasks", Workspace(run), settings, in_pipeline=False)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A model that has been trained on 6 tasks and 10 logs."""
    write_data(folder := tmp_path_factory.mktemp("first"), tasks=6, logs=10)
    return trimtab.train(settings_of(folder), output_dir=folder / "run").model


def test_new_data_is_learned_with_the_earlier_and_only_once(first, tmp_path):
    def look(start, last_version=None):
        return look_for_new_data(context_of(tmp_path, run, start), last_version)

    run = tmp_path / "run"
    write_data(tmp_path, tasks=9, logs=14)
    found = "3 new tasks and 6 earlier ones; 4 new logs and 10 earlier ones"
    assert look(first) == (True, f"There are {found}.")
    second = trimtab.train(settings_of(tmp_path, first), output_dir=run, until="rl").model

    trained_on, before = TrainedOn.read(second), TrainedOn.read(first)
    tasks, demos = read_tasks(Workspace(run).tasks("train")), read_episodes(Workspace(run).demos)
    assert set(map(hash_task, tasks[-3:])) == trained_on.tasks - before.tasks
    assert set(map(hash_demo, demos[-4:])) == trained_on.demos - before.demos
    weights = [path / "model.safetensors" for path in (first, run / "models/sft")]
    assert weights[0].read_bytes() != weights[1].read_bytes()
    assert look(second) == (False, "There are no new tasks; no new logs.")
    assert look(first, "2") == (
        False,
        f"The last run had the same data ({found}), and gave version 2.",
    )
    write_data(tmp_path, tasks=10, logs=14)
    assert look(first, "2")[0]


@pytest.mark.parametrize(
    ("data", "sections", "why"),
    [
        ((6, 0), {}, "no new tasks; no new logs"),
        ((6, 10, 2), {}, "no new logs (rejected: 2 failed)"),
        ((6, 11), {"validate_demos": {"min_episodes": 12}}, "validate_demos.min_episodes"),
        ((9, 10), {"rewards": {}, "validate_rollouts": {}}, "so RL has no signal"),
    ],
)
def test_nothing_to_learn_is_explained(first, tmp_path, data, sections, why):
    write_data(tmp_path, *data)
    greedy = {"rollout": {"max_turns": 1, "max_reply_tokens": 8, "temperature": 1e-4}}
    has_work, text = look_for_new_data(
        context_of(tmp_path, tmp_path, first, **greedy | sections), None
    )
    assert not has_work
    assert why in text


def test_files_that_have_lost_the_earlier_data_are_pointed_out(first, tmp_path):
    write_data(tmp_path, tasks=6, logs=20)
    logs = tmp_path / "logs.jsonl"
    logs.write_text("\n".join(logs.read_text().splitlines()[10:]))
    has_work, text = look_for_new_data(context_of(tmp_path, tmp_path, first), None)
    assert has_work
    assert "10 new logs and 0 earlier ones. Keep the earlier ones in your files" in text


def test_without_new_logs_the_warm_start_passes_through_and_is_not_a_new_version(first, tmp_path):
    write_data(tmp_path, tasks=9, logs=10)
    same = trimtab.train(settings_of(tmp_path, first), output_dir=tmp_path, until="sft").model
    with open_store(tmp_path / "state") as store:
        version = register(store, "agent", first, {})
        assert registered_version(store, "agent", same) == version
        card = read(same / "trimtab.json") | {"system": "Another prompt"}
        (same / "trimtab.json").write_text(json.dumps(card))
        assert registered_version(store, "agent", same) is None


def test_an_edited_picture_of_the_logs_is_only_new_data(tmp_path):
    write_data(tmp_path, tasks=2, logs=0)
    logs, reply = [], ["assistant", "<action>up</action>"]
    for side in range(4, 15):
        plain("red", (side, side)).save(tmp_path / f"{side}.png")
        logs.append({"messages": [["user", "<image>"], reply], "image": f"{side}.png"})
    (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, logs)))
    model = {"name": "scratch", "scratch": {"layers": 1, "width": 32, "tower": {"grid": 2}}}
    context = context_of(tmp_path, tmp_path / "run", model=model)
    trimtab.train(context.settings, output_dir=tmp_path / "run")
    plain("blue").save(tmp_path / "4.png")
    assert changed_data(context) == {tmp_path / "4.png"}


def test_only_a_finished_run_with_unchanged_settings_has_only_new_data(first):
    folder = (run := first.parents[1]).parent
    assert not changed_data(context_of(folder, run))
    write_data(folder, tasks=7, logs=11)
    context = context_of(folder, run)
    assert changed_data(context) == {folder / "tasks.jsonl", folder / "logs.jsonl"}
    assert not changed_data(replace(context, settings=settings_of(folder, seed=1)))
    (run / "reports/rl.jsonl").unlink()
    assert not changed_data(context)
