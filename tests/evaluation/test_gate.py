import math
import random
from dataclasses import replace

import pytest

from helpers import make_episode
from trimtab.episodes import Group, Task
from trimtab.errors import DataError
from trimtab.evaluation.gate import Scorecard, check_promotion, check_regression_tasks
from trimtab.evaluation.results import Results
from trimtab.evaluation.settings import PromotionSettings


def card(wins, tasks=200, **more):
    return Scorecard({str(task): float(task in wins) for task in range(tasks)}, **more)


def verdict(challenger, champion=None, **settings):
    return check_promotion(challenger, champion, PromotionSettings(**settings))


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
        ({"max_mean_turns": 2.5}, "3.00 turns on average, above the limit of 2.5"),
        ({"max_mean_tokens": 39}, "40.00 tokens on average, above the limit of 39"),
        ({"min_rewards": {"never_paid": 0.1}}, "'never_paid', at 0, is below"),
    ],
)
def test_each_floor_holds_for_the_first_model_and_for_later_ones(champion, floor, said):
    challenger = card(range(100), valid_format=0.9, rewards={"polite": 0.4}, turns=3, tokens=40)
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


def scored(values, metric):
    """Every episode wins. A value of None is a task on which the environment broke."""

    def episodes(value):
        fields = {"score": {"score": value}, "polite": {"reward_parts": {"polite": value}}}
        episode = make_episode([value if metric == "return" else 0.0])
        return (replace(episode, success=True, **fields.get(metric, {})),)

    groups = [
        Group(Task(str(task), {}), () if value is None else episodes(value))
        for task, value in enumerate(values)
    ]
    return Scorecard.of(Results(groups), metric)


@pytest.mark.parametrize("metric", ["score", "return", "polite"])
@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
def test_another_metric_is_judged_in_its_own_unit(metric, unit):
    old = [unit * (task % 7 - 20) for task in range(100)]
    new = [value + unit * (task % 3) for task, value in enumerate(old)]
    cards, settings = (scored(new, metric), scored(old, metric)), {"metric": metric}
    found = verdict(*cards, **settings, min_gain=unit / 2)
    assert found.passed
    assert found.measured["gain"] == pytest.approx(0.99 * unit)
    assert f"in '{metric}'" in found.reasons[0]
    assert not verdict(*cards, **settings, min_gain=unit).passed
    assert not verdict(cards[0], cards[0], **settings, min_gain=0).passed


def test_breaking_the_environment_does_not_pay_when_scores_are_negative():
    broke, champion = scored([-5.0] * 60 + [None] * 40, "score"), scored([-5.0] * 100, "score")
    assert verdict(broke, champion, metric="score").measured["gain"] == 0


def test_breaking_the_environment_in_some_repeats_is_no_better_than_losing_them():
    won, lost = (replace(make_episode([0.0]), success=each) for each in (True, False))
    tasks = [Task(str(task), {}) for task in range(100)]
    breaks = Scorecard.of(Results([Group(task, (won,), (lost,) * 3) for task in tasks]))
    loses = Scorecard.of(Results([Group(task, (won, lost, lost, lost)) for task in tasks]))
    assert verdict(breaks, loses).measured["gain"] == 0


def test_a_reward_that_no_episode_got_is_named():
    cards = [scored([1.0] * 60, "polite")] * 2
    assert "Did you mean 'polite'" in verdict(*cards, metric="polit").reasons[0]
    assert "No episode" not in verdict(*cards, metric="polite").reasons[0]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_score_that_is_no_number_is_refused(value):
    with pytest.raises(DataError, match="not a number"):
        scored([1.0, value], "score")


def test_a_regression_task_must_be_won_in_most_episodes():
    rates = Scorecard({"refund": 0.6, "login": 0.5, "flaky": 1.0}, broken={"flaky": 0.8})
    assert check_regression_tasks(rates, ["refund"]).passed
    found = check_regression_tasks(rates, ["refund", "login", "flaky", "broke"])
    assert found == (False, "It fails 3 of 4 regression tasks: login, flaky, broke.")
