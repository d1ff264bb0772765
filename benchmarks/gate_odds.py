"""Simulates how often the default promotion gate passes a challenger with a known true gain.

Each task is one that only the challenger wins, one that only the champion wins, or a tie.
"""

from collections import Counter

import numpy as np

from trimtab.evaluation.gate import Scorecard, check_promotion
from trimtab.evaluation.settings import PromotionSettings

TASKS = (50, 128, 256, 512, 1024, 2048)
GAINS = (-0.03, 0.0, 0.05, 0.10)
DISAGREEMENTS = (0.1, 0.25, 0.5)


def chance(tasks: int, gain: float, disagreement: float, trials: int = 20_000) -> float:
    """Returns the chance of promotion. `disagreement` is the share of tasks that only one wins."""
    shares = [(disagreement + gain) / 2, (disagreement - gain) / 2, 1 - disagreement]
    drawn = Counter(
        map(tuple, np.random.default_rng(0).multinomial(tasks, shares, trials).tolist())
    )
    return sum(times for outcome, times in drawn.items() if _promotes(*outcome)) / trials


def _promotes(wins: int, losses: int, ties: int) -> bool:
    def card(*counts: tuple[float, int]) -> Scorecard:
        results = [result for result, count in counts for _ in range(count)]
        return Scorecard({str(task): result for task, result in enumerate(results)})

    challenger = card((1.0, wins), (0.0, losses), (1.0, ties))
    champion = card((0.0, wins), (1.0, losses), (1.0, ties))
    return check_promotion(challenger, champion, PromotionSettings()).passed


if __name__ == "__main__":
    print("| tasks |", " | ".join(f"{100 * gain:+.0f} points" for gain in GAINS), "|")
    for tasks in TASKS:
        cells = (
            " / ".join(f"{100 * chance(tasks, gain, each):.1f}" for each in DISAGREEMENTS)
            for gain in GAINS
        )
        print(f"| {tasks} |", " | ".join(cells), "|")
