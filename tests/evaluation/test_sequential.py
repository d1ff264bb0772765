from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gate_odds import cases, sampled_wins, simulate, wins
from trimtab.errors import SettingsError
from trimtab.evaluation.comparison import Comparison, Scorecard
from trimtab.evaluation.gate import check_sequentially
from trimtab.evaluation.sequential import Look, plan_looks, task_budget
from trimtab.evaluation.settings import PromotionSettings
from trimtab.settings import check_settings


def plan(supply=10**6, is_sampled=True, **settings):
    return plan_looks(PromotionSettings(**settings), 512, supply, is_sampled)


@given(
    supply=st.integers(1, 10**4),
    test_size=st.integers(1, 4096),
    budget=st.none() | st.integers(300, 10**4),
    tasks=st.none() | st.integers(1, 300),
    is_sampled=st.booleans(),
)
def test_any_plan_grows_within_its_budget_and_spends_the_error_rate_once(
    supply, test_size, budget, tasks, is_sampled
):
    settings = PromotionSettings(max_tasks=budget, tasks=tasks)
    looks, most = (
        plan_looks(settings, test_size, supply, is_sampled),
        task_budget(settings, test_size),
    )
    assert sum(look.error for look in looks) == pytest.approx(0.05)
    assert looks[0].tasks >= min(supply, tasks or 1)
    assert looks[-1].tasks == min(supply, most) <= looks[-1].plays <= most
    assert all(one.plays < two.plays for one, two in pairwise(looks))
    assert all(look.repeats == 1 or (is_sampled and look.tasks == supply) for look in looks)


def test_the_usual_plans():
    assert [look.tasks for look in plan()] == [128, 256, 512, 1024, 2048]
    assert [look.tasks for look in plan(metric="score")] == [512, 1024, 2048]
    assert [(look.tasks, look.repeats) for look in plan(280)] == [(280, 1), (280, 3), (280, 7)]
    assert plan(280, is_sampled=False) == [Look(280)]
    assert plan(30) == [Look(30)]


@pytest.mark.parametrize("supply", [100, 10**6])
def test_a_number_of_tasks_alone_is_still_a_fixed_test(supply):
    assert plan(supply, tasks=300) == [Look(min(supply, 300), 1, 0.05)]


def judge(new, old, kind=None, **changes):
    """`new` and `old` say whether a task's number is won, and `kind` gives its type."""
    settings = PromotionSettings(**changes)

    def play(look):
        tasks = range(look.tasks)
        types = {str(task): kind(task) for task in tasks if kind}
        cards = ({str(task): float(won(task)) for task in tasks} for won in (new, old))
        return Comparison(*(Scorecard(each, types=types) for each in cards))

    return check_sequentially(play, plan(**changes), settings, 512)


def test_a_clear_answer_stops_at_the_first_look():
    half, most = (lambda task: task % 2), (lambda task: task % 8 > 0)
    better, worse = judge(most, half), judge(half, most)
    assert (better.passed, worse.passed) == (True, False)
    assert better.measured["tasks"] == worse.measured["tasks"] == 128
    assert "stop early" in better.reasons[0]
    assert "rest of the budget" in worse.reasons[0]


def test_a_clear_gain_waits_for_a_floor_or_a_type_that_is_in_doubt():
    slow_start = judge(lambda task: task > 50, lambda task: False, min_success=0.85)
    assert (slow_start.passed, slow_start.measured["tasks"]) == (True, 512)

    def is_rare(task):
        return task % 32 == 0

    hidden = judge(lambda task: task % 64 > 0, is_rare, kind=lambda task: str(is_rare(task)))
    assert (hidden.passed, hidden.measured["tasks"]) == (False, 512)
    assert "'True' regress" in hidden.reasons[0]


@pytest.mark.parametrize("disagreement", [0.1, 0.25, 0.5])
def test_an_equal_challenger_rarely_passes(disagreement):
    assert simulate(wins(0.0, disagreement), 400).high <= 0.025
    assert simulate(wins(0.0, disagreement), 2000, supply=64).passes <= 0.025


def test_a_small_gain_usually_passes_and_a_large_one_passes_early():
    assert simulate(wins(0.05, 0.25), 300).passes >= 0.8
    assert simulate(sampled_wins(0.05), 300, supply=256).passes >= 0.75
    large = simulate(wins(0.1, 0.25), 300)
    assert large.passes > 0.95
    assert large.plays < 512


@pytest.mark.parametrize("case", ["equal Pareto scores", "equal means, skewed"])
def test_heavy_tails_do_not_pass_an_equal_challenger(case):
    draw, changes = cases()[case]
    assert simulate(draw, 500, **changes).passes <= 0.025


@pytest.mark.parametrize(
    ("promotion", "said"),
    [
        ({"metric": "scor"}, "Did you mean 'score'"),
        ({"metric": "rude"}, "negative weight"),
        ({"min_gain": 5}, "less than 1 for success"),
        ({"tasks": 512, "max_tasks": 256}, "less than 'tasks'"),
        ({"max_tasks": 10}, "less than 'min_tasks'"),
    ],
)
def test_settings_that_cannot_work_are_refused(promotion, said):
    rewards = {"rude": {"function": "builtins:len", "weight": -1}}
    given = {"model": {"name": "scratch"}, "env": {"name": "frozenlake"}, "rewards": rewards}
    with pytest.raises(SettingsError, match=said):
        check_settings(given | {"promotion": promotion}, "params.yaml")
