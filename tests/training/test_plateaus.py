import pytest

from trimtab.training.guard import find_plateau


@pytest.mark.parametrize(
    ("success", "flat", "kind", "words"),
    [
        (1, 1, "solved", "all tasks succeed"),
        (0.99, 0.85, "solved", "99.0% of the tasks succeed"),
        (0.77, 0.95, "stall", "always succeeds or always fails"),
        (0.01, 0.95, "stall", "nearly all tasks fail"),
    ],
)
def test_a_stall_is_told_from_a_solved_task(success, flat, kind, words):
    plateau = find_plateau([{"success": success, "flat_share": flat}] * 4, 0.98)
    assert plateau.kind == kind
    assert words in plateau.text


@pytest.mark.parametrize(("success", "flat"), [(0, 0.5), (1, 0.5), (0.96, 0.92)])
def test_while_returns_differ_there_is_more_to_learn(success, flat):
    assert find_plateau([{"success": success, "flat_share": flat}] * 4, 0.98) is None
