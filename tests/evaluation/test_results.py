from itertools import combinations
from statistics import fmean

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from helpers import make_group
from trimtab.evaluation.results import Results, pass_at_k


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_share_of_subsets_with_a_win(wins, k):
    k = min(k, len(wins))
    assert pass_at_k(len(wins), sum(wins), k) == approx(fmean(map(any, combinations(wins, k))))


def test_a_task_that_lost_episodes_to_errors_counts_only_where_it_has_enough():
    summary = Results([make_group([1, 0, 0], "whole"), make_group([0], "broken")]).summary()
    assert summary["pass_at_k"] == approx({"1": 1 / 6, "2": 2 / 3, "3": 1})
