"""Simulates how often the promotion gate passes a challenger with a known true gain.

Only the episodes' results are simulated. The looks and the verdicts come from the gate's own code,
under the default settings. The fixed test beside it is `promotion.tasks: 512`.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from trimtab.evaluation.comparison import Comparison, Scorecard
from trimtab.evaluation.gate import check_sequentially
from trimtab.evaluation.intervals import success_interval
from trimtab.evaluation.sequential import Look, plan_looks
from trimtab.evaluation.settings import PromotionSettings

TEST_SIZE = 512

Draw = Callable[[np.random.Generator, int, int], np.ndarray]
"""Takes the numbers of tasks and repeats. Returns [challenger or champion, task, repeat]."""


def wins(gain: float, disagreement: float) -> Draw:
    """Each task has one outcome, however often it is played. `disagreement` have one winner."""

    def draw(rng: np.random.Generator, tasks: int, repeats: int) -> np.ndarray:
        point = rng.random((tasks, 1)).repeat(repeats, axis=1)
        only_new, is_tie = point < (disagreement + gain) / 2, point >= disagreement
        return np.stack([only_new | is_tie, ~only_new])

    return draw


def sampled_wins(gain: float) -> Draw:
    """Tasks differ in difficulty, and each episode is a new draw. About 25% of pairs disagree."""

    def draw(rng: np.random.Generator, tasks: int, repeats: int) -> np.ndarray:
        old = rng.beta(0.5, 0.5, (tasks, 1))
        return rng.random((2, tasks, repeats)) < np.stack([old + 2 * gain * (1 - old), old])

    return draw


def scores(new: Callable[..., np.ndarray], old: Callable[..., np.ndarray]) -> Draw:
    """Each model's scores come from its own function of a generator and `size`."""
    return lambda rng, *size: np.stack([new(rng, size=size), old(rng, size=size)])


def rare_loss(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """Scores 1, except for one episode in 200 that brings the mean to 0."""
    return np.where(rng.random(size) < 1 / 200, -199.0, 1.0)


@dataclass(frozen=True)
class Odds:
    passes: float
    high: float
    """The upper end of the 95% interval of `passes`."""
    plays: float
    """The mean number of tasks that each model played, with repeats."""

    def __str__(self) -> str:
        return f"{self.passes:.2%} (up to {self.high:.2%}) | {self.plays:.0f}"


def simulate(draw: Draw, trials: int, supply: int = 10**9, **changes: object) -> Odds:
    """Runs the gate `trials` times on `supply` held-out tasks. `changes` go under `promotion`."""
    settings, rng = PromotionSettings.model_validate(changes), np.random.default_rng(0)
    looks = plan_looks(settings, TEST_SIZE, supply, is_sampled=True)
    ids = [str(task) for task in range(looks[-1].tasks)]
    always_wins = {look: dict.fromkeys(ids[: look.tasks], 1.0) for look in looks}

    def card(results: np.ndarray, look: Look) -> Scorecard:
        means = results[: look.tasks, : look.repeats].mean(axis=1)
        by_task = dict(zip(ids, means.tolist(), strict=False))
        if settings.metric == "success":
            return Scorecard(by_task)
        return Scorecard(always_wins[look], metric_by_task=by_task)

    def play(results: np.ndarray, look: Look) -> Comparison:
        return Comparison(card(results[0], look), card(results[1], look))

    passed, plays = [], []
    for _ in range(trials):
        results = draw(rng, looks[-1].tasks, looks[-1].repeats)
        verdict = check_sequentially(partial(play, results), looks, settings, TEST_SIZE)
        passed.append(float(verdict.passed))
        plays.append(verdict.measured["tasks"] * verdict.measured["repeats"])
    rate = success_interval(passed)
    return Odds(rate.estimate, rate.high, float(np.mean(plays)))


def cases() -> dict[str, tuple[Draw, dict[str, object]]]:
    """Returns each row of the table: its results, and its arguments for `simulate`."""
    rng, score = np.random.Generator, {"metric": "score", "min_gain": 0}
    lognormal, pareto = partial(rng.lognormal, sigma=2), partial(rng.pareto, a=1.5)
    rows: dict[str, tuple[Draw, dict[str, object]]] = {}
    for name, gain, changes, shares in (
        ("equal", 0.0, {}, [0.25]),
        ("+5 points", 0.05, {}, [0.25, 0.5]),
        ("+10 points", 0.10, {}, [0.25]),
        ("equal, min_gain 0", 0.0, {"min_gain": 0}, [0.1, 0.5]),
    ):
        for share in shares:
            rows[f"{name}, {share:.0%} disagree"] = wins(gain, share), changes
    for name, gain, changes in (("equal, min_gain 0", 0.0, {"min_gain": 0}), ("+5", 0.05, {})):
        few = changes | {"supply": 256}
        rows[f"256 tasks, sampled, {name}"] = sampled_wins(gain), few
        rows[f"256 tasks, not random, {name}"] = wins(gain, 0.25), few
    return rows | {
        "equal log-normal scores": (scores(lognormal, lognormal), score),
        "equal Pareto scores": (scores(pareto, pareto), score),
        "equal means, skewed": (
            scores(partial(rng.normal, loc=np.exp(0.5), scale=0.1), rng.lognormal),
            score,
        ),
        "equal means, rare loss": (scores(rare_loss, partial(rng.normal, scale=0.1)), score),
        "normal scores, +0.1": (scores(partial(rng.normal, loc=0.1), rng.normal), score),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="for each figure")
    trials = parser.parse_args().trials
    print("| challenger | sequential: passes | tasks | fixed: passes | tasks |")
    for name, (draw, changes) in cases().items():
        both = (simulate(draw, trials, **changes, tasks=tasks) for tasks in (None, TEST_SIZE))
        print(f"| {name} |", " | ".join(map(str, both)), "|", flush=True)
