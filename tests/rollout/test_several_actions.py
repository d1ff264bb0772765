import pytest

from helpers import LIMITS, always, lake_task, make_rollouts, tagged
from trimtab.chat.settings import PromptSettings
from trimtab.episodes import StopReason


def play(reply, picture, **limits):
    prompt = PromptSettings(history="all", actions_per_turn=3)
    rollouts = make_rollouts(prompt=prompt, limits=LIMITS.model_copy(update=limits))
    return rollouts.rollout_one(always(tagged(reply)), lake_task(picture), 0)


@pytest.mark.parametrize(
    ("reply", "picture", "played", "valid"),
    [
        ("Right || DOWN", "P_ OG", ("right", "down"), True),
        ("right || right || left", "P_G", ("right", "right"), True),
        ("right||right||right||right", "P___G", ("right",) * 3, True),
        ("jump || right", "PG", ("right",), False),
        (" || ", "PG", (), False),
    ],
)
def test_actions_run_in_order_until_the_end_and_unknown_ones_are_skipped(
    reply, picture, played, valid
):
    turn = play(reply, picture).turns[0]
    assert (turn.actions, turn.valid) == (played, valid)


def test_an_episode_has_a_budget_of_actions():
    episode = play("right || right || right", "P_____G", max_actions=5)
    assert [len(turn.actions) for turn in episode.turns] == [3, 2]
    assert episode.stop_reason is StopReason.TURN_LIMIT
