from dataclasses import replace
from itertools import combinations, cycle

import pytest

from helpers import lake_tasks, make_lake
from trimtab.datasets.settings import TaskSettings
from trimtab.datasets.tasks import read_tasks, split_tasks, write_tasks
from trimtab.episodes import Task
from trimtab.errors import DataError, SettingsError

SMALL = TaskSettings(train=200, validation=30, test=30)


def env_with_tasks(tasks):
    env = make_lake()
    env.tasks, env.split_by = lambda: tasks, "id"
    return env


def test_the_lists_are_disjoint_by_identity_even_when_the_generator_repeats_itself():
    lists = split_tasks(make_lake(size=2), SMALL.model_copy(update={"split_by": "id"}))
    ids = [task.id for tasks in lists.values() for task in tasks]
    assert len(ids) == len(set(ids)) < 50


def test_a_task_keeps_its_split_as_the_data_grows_or_is_reordered():
    tasks = lake_tasks(600)
    few = split_tasks(env_with_tasks(tasks[:100]), SMALL)
    many = split_tasks(
        env_with_tasks(tasks[::-1]), TaskSettings(train=999, validation=999, test=999)
    )
    assert all(task in many[split] for split in few for task in few[split])
    assert len(many["test"]) == pytest.approx(60, abs=20)


@pytest.mark.parametrize(("field", "disjoint"), [(None, True), ("lake", True), ("id", False)])
def test_a_map_stays_in_one_split_unless_the_user_picks_another_field(field, disjoint):
    lists = split_tasks(make_lake(size=3), SMALL.model_copy(update={"split_by": field}))
    lakes = [{task.data["lake"] for task in tasks} for tasks in lists.values()]
    assert all(one.isdisjoint(other) for one, other in combinations(lakes, 2)) == disjoint


def test_an_unknown_field_is_refused():
    with pytest.raises(SettingsError, match="Did you mean 'lake'"):
        split_tasks(make_lake(), SMALL.model_copy(update={"split_by": "lakes"}))


def test_an_official_split_takes_precedence():
    splits = cycle(["train", "validation", "test"])
    tasks = [replace(Task.of(number=number), split=next(splits)) for number in range(9)]
    assert split_tasks(env_with_tasks(tasks), SMALL)["test"] == tasks[2::3]


def test_too_few_tasks_for_three_lists_is_an_error():
    with pytest.raises(DataError, match="None of the environment's 1 tasks"):
        split_tasks(env_with_tasks(lake_tasks(1)), SMALL)


def test_a_list_reads_back_after_an_editor_saved_it(tmp_path):
    path, tasks = tmp_path / "tasks.jsonl", [*lake_tasks(2), Task.of(text="√\u2028")]
    write_tasks(path, tasks)
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert read_tasks(path) == tasks


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no task"),
        ("\n{", "line 2, is not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"format_version": 1, "data": {}}', "has no 'id'"),
        ('{"format_version": 2, "id": "a", "data": {}}', "format_version 2"),
    ],
)
def test_a_bad_list_is_refused(tmp_path, text, message):
    (tmp_path / "tasks.jsonl").write_text(text)
    with pytest.raises(DataError, match=message):
        read_tasks(tmp_path / "tasks.jsonl")
