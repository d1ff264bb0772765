"""The replay buffer, which keeps the best success of each hard group to train on it again."""

import pickle
import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from trimtab.algorithms.settings import ReplaySettings
from trimtab.episodes import Episode, Group, Tokens, mean

ReplayedEpisode = list[Tokens]
"""The turns of one episode. The expert's have no log-probabilities."""

_FILE = "replay.pickle"


@dataclass
class ReplayBuffer:
    """Holds the episodes that may be replayed, in one list for each iteration, oldest first."""

    by_iteration: list[list[ReplayedEpisode]] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.by_iteration))

    def add(
        self, groups: Iterable[Group], settings: ReplaySettings, expert: Iterable[Group] = ()
    ) -> None:
        """Adds one iteration's hard groups and expert episodes, and drops the oldest ones."""
        hard = (
            group
            for group in groups
            if mean(episode.success for episode in group.episodes) <= settings.max_success
        )
        by_expert = ([replace(turn, logprobs=()) for turn in best_success(each)] for each in expert)
        episodes = list(filter(None, [*map(best_success, hard), *by_expert]))
        self.by_iteration = [*self.by_iteration, episodes][-settings.max_age :]

    def sample(self, count: int, seed: int) -> list[ReplayedEpisode]:
        """Draws `count` different episodes, or all of them if there are fewer."""
        stored = [episode for episodes in self.by_iteration for episode in episodes]
        return random.Random(seed).sample(stored, min(count, len(stored)))

    def save(self, folder: Path) -> None:
        """Writes the buffer into a checkpoint, unless it is empty."""
        if self.by_iteration:
            # Plain dictionaries still load if `Tokens` moves or gains a field.
            stored = [[list(map(vars, turns)) for turns in each] for each in self.by_iteration]
            (folder / _FILE).write_bytes(pickle.dumps(stored))

    def load(self, folder: Path) -> None:
        """Replaces the buffer with that of a checkpoint."""
        path = folder / _FILE
        stored = pickle.loads(path.read_bytes()) if path.exists() else []
        self.by_iteration = [
            [[Tokens(**turn) for turn in turns] for turns in each] for each in stored
        ]


def best_success(group: Group) -> ReplayedEpisode:
    """Returns the turns to replay of the group's best successful episode, if it has one.

    The best has the highest return, then the fewest turns, then the likeliest replies. Its turns
    that are invalid, are not trained or got a negative advantage are left out.
    """

    def rank(episode: Episode) -> tuple[float, int, float]:
        logp = sum(sum(turn.tokens.logprobs) for turn in episode.turns if turn.tokens)
        return episode.total_reward, -len(episode.turns), logp

    best = max((each for each in group.episodes if each.success), key=rank, default=None)
    return [
        turn.tokens
        for turn in (best.turns if best else ())
        if turn.tokens and turn.train and turn.valid and (turn.advantage or 0) >= 0
    ]
