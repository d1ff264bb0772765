from helpers import make_group
from trimtab.episodes import Task
from trimtab.training.exploration import choose_tasks, extend_streaks


def test_a_streak_grows_with_each_flat_group_and_ends_with_any_other():
    groups = [make_group([0, 0], "a"), make_group([0, 1], "b"), make_group([1, 1], "c")]
    assert extend_streaks({"a": 2, "b": 5, "d": 1}, groups) == {"a": 3, "b": 0, "c": 1, "d": 1}


def test_two_flat_groups_make_a_task_four_times_as_rare():
    tasks, _ = choose_tasks(lambda at: Task("ab"[at % 2], {}), 0, 5000, {"a": 2}, seed=0)
    assert 950 < sum(task.id == "a" for task in tasks) < 1050
