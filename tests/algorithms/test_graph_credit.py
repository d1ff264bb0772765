import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_episode
from trimtab.algorithms.advantages import graph, grpo, next_state_values, step_advantages
from trimtab.algorithms.settings import AdvantageSettings

SETTINGS = AdvantageSettings(name="graph", gamma=0.5, norm="mean")


def path(states, won):
    return make_episode([0] * (len(states) - 1) + [int(won)], states=states)


def step_term(episodes):
    return graph(episodes, SETTINGS) - grpo(episodes, SETTINGS)


def test_a_good_move_of_a_failed_episode_gets_the_credit_of_the_win_from_its_next_state():
    episodes = [path("AB", True), path("AB", False), path("AC", False)]
    # V(B) = 0.5 · (1 + 0) / 2, and V(C) = 0, which counts as 0.01.
    assert next_state_values(episodes, 0.5).tolist() == [0.25, 1, 0.25, 0, 0, 0]
    at_a, at_b = math.log(25) / 3, math.log(100) / 2
    assert step_term(episodes) == pytest.approx([at_a, at_b, at_a, -at_b, -2 * at_a, 0])
    assert step_advantages(episodes, SETTINGS)[2] < 0  # GiGPO blames that move.


def test_a_move_that_changes_nothing_is_worse_than_the_winning_one():
    # V(A) = 0.5 · (V(A) + 1) / 2.
    assert next_state_values([path("AA", True)], 0.5) == pytest.approx([1 / 3, 1])
    assert step_term([path("AA", True)]) == pytest.approx(np.log(3) / 2 * np.array([-1, 1]))


def test_a_group_without_a_win_gets_no_credit_and_an_empty_episode_changes_nothing():
    assert not step_term([path("ABA", False), path("AC", False)]).any()
    won = [path("AB", True), path("A", False)]
    assert step_term([make_episode([]), *won]).tolist() == step_term(won).tolist()


@given(
    st.lists(st.tuples(st.text("ABCD", min_size=1, max_size=9), st.booleans()), min_size=1),
    st.sampled_from([0.0, 0.5, 0.95, 1.0]),
)
def test_the_values_solve_their_equation(paths, gamma):
    reached = next_state_values([path(*each) for each in paths], gamma)
    states = np.array([*"".join(states for states, _ in paths)])
    expected = [
        value
        for own, won in paths
        for value in (*(gamma * reached[states == each].mean() for each in own[1:]), float(won))
    ]
    assert reached == pytest.approx(expected, abs=1e-9)
