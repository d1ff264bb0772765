"""Measures of a batch of rollouts. Give them every group sampled: filtering flatters a policy."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trimtab.algorithms.filters import is_flat
from trimtab.algorithms.settings import FLAT_TOLERANCE
from trimtab.episodes import Episode, Group, StopReason, episodes_of, turns_of

_FIRST_ITERATIONS = 10


def mean(values: Iterable[float]) -> float:
    """0 for no values."""
    listed = list(values)
    return sum(listed) / len(listed) if listed else 0.0


def valid_share(episodes: Sequence[Episode]) -> float:
    return mean(turn.valid for turn in turns_of(episodes))


def rollout_metrics(groups: Sequence[Group], tolerance: float = FLAT_TOLERANCE) -> dict[str, float]:
    episodes = episodes_of(groups)
    turns = turns_of(episodes)
    errors = sum(len(group.errors) for group in groups)
    return {
        "success": mean(episode.success for episode in episodes),
        "reward": mean(episode.total_reward for episode in episodes),
        "reward_std": mean(
            float(np.std(group.returns, ddof=1)) for group in groups if len(group.episodes) > 1
        ),
        "valid_format": valid_share(episodes),
        "turns": mean(len(episode.turns) for episode in episodes),
        "flat_share": mean(is_flat(group, tolerance) for group in groups),
        "revisited_share": sum(map(_revisits, groups)) / max(len(turns), 1),
        "reply_limit_share": mean(turn.stop_reason is StopReason.REPLY_LIMIT for turn in turns),
        "turn_limit_share": mean(each.stop_reason is StopReason.TURN_LIMIT for each in episodes),
        "prompt_limit_share": mean(
            each.stop_reason is StopReason.PROMPT_LIMIT for each in episodes
        ),
        "void_share": mean(each.stop_reason is StopReason.VOID for each in episodes),
        "diverged_share": mean(each.stop_reason is StopReason.DIVERGED for each in episodes),
        "error_share": errors / (errors + len(episodes)),
        "score": mean(episode.score for episode in episodes),
        **{f"reward/{name}": value for name, value in reward_parts(episodes).items()},
    }


def _revisits(group: Group) -> int:
    """The turns whose state is met more than once, and so can have a step advantage."""
    visits = Counter(turn.state_key for turn in turns_of(group.episodes))
    return sum(count for count in visits.values() if count > 1)


def echo_trap_signs(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The last record against those before it: RAGEN's early signs, and its late one."""
    *earlier, now = records
    signs = {}
    for name in ("reward_std", "grad_norm"):
        at_first = mean(record[name] for record in records[:_FIRST_ITERATIONS] if name in record)
        if at_first and name in now:
            signs[f"{name}_vs_start"] = now[name] / at_first
    if earlier and "entropy" in earlier[-1] and "entropy" in now:
        signs["entropy_change"] = now["entropy"] - earlier[-1]["entropy"]
    return signs


def reward_parts(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each named reward's mean over episodes, before its weight."""
    names = sorted({name for episode in episodes for name in episode.reward_parts})
    return {name: mean(each.reward_parts.get(name, 0.0) for each in episodes) for name in names}
