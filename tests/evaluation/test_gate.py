import random

import pytest

from gate_odds import chance
from trimtab.evaluation.gate import Scorecard, check_promotion
from trimtab.evaluation.settings import PromotionSettings


def card(wins, tasks=200, **more):
    return Scorecard({str(task): float(task in wins) for task in range(tasks)}, **more)


def verdict(challenger, champion=None, **settings):
    return check_promotion(challenger, champion, PromotionSettings(**settings))


@pytest.mark.parametrize("disagreement", [0.1, 0.25, 0.5])
@pytest.mark.parametrize("tasks", [50, 64, 256])
def test_an_equal_challenger_rarely_passes_and_a_worse_one_hardly_ever(tasks, disagreement):
    assert chance(tasks, 0.0, disagreement) <= 0.05
    assert chance(tasks, -0.03, disagreement) <= 0.01


def test_a_real_gain_usually_passes():
    assert chance(512, 0.1, 0.25, trials=500) > 0.95


def test_the_gain_must_clear_the_minimum_with_its_whole_interval():
    better, champion = card(range(130)), card(range(100))
    found = verdict(better, champion)
    assert found.passed
    assert found.measured["low"] < found.measured["gain"] == pytest.approx(0.15)
    assert not verdict(better, champion, min_gain=0.12).passed
    assert not verdict(champion, champion, min_gain=0).passed


@pytest.mark.parametrize("champion", [None, card([])])
@pytest.mark.parametrize(
    ("floor", "said"),
    [
        ({"min_success": 0.6}, "Success, at 50.0%, is below"),
        ({"min_valid_format": 0.95}, "Valid format, at 90.0%, is below"),
        ({"min_rewards": {"polite": 0.5}}, "'polite', at 0.4, is below"),
        ({"min_rewards": {"never_paid": 0.1}}, "'never_paid', at 0, is below"),
    ],
)
def test_each_floor_holds_for_the_first_model_and_for_later_ones(champion, floor, said):
    challenger = card(range(100), valid_format=0.9, rewards={"polite": 0.4})
    assert verdict(challenger, champion).passed
    (reason,) = verdict(challenger, champion, **floor).reasons
    assert said in reason


def test_a_gain_overall_does_not_excuse_a_type_that_clearly_fell():
    types = {str(task): "heat" if task < 30 else "pick" for task in range(200)}
    (reason,) = verdict(card(range(15, 200), types=types), card(range(60))).reasons
    assert "'heat' regress" in reason
    assert verdict(card(range(2, 200), types=types), card(range(60))).passed


def test_many_equal_types_seldom_look_like_a_regression():
    rng, types = random.Random(0), {str(task): str(task % 20) for task in range(600)}

    def lucky():
        return card({task for task in range(600) if rng.random() < 0.5}, 600, types=types)

    verdicts = [verdict(lucky(), lucky()) for _ in range(200)]
    assert sum("regress:" in " ".join(each.reasons) for each in verdicts) <= 15


def test_too_few_shared_tasks_replace_nobody():
    assert "min_tasks" in verdict(card(range(200)), card([], tasks=20)).reasons[0]


def test_tasks_on_which_only_the_challenger_broke_the_environment_count_against_it():
    champion = card([*range(100), *range(184, 200)])
    assert verdict(card([*range(112), *range(184, 200)]), champion).passed
    assert not verdict(card(range(112), tasks=184), champion).passed
