"""Looks for signs of reward hacking in a run's metrics. They are warnings, and change nothing.

Each rule compares the latest iterations with the first ones.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trimtab.episodes import mean

_MIN_WINDOW, _MAX_WINDOW = 5, 10
# The bar is high because the rules are applied after every iteration.
_STANDARD_ERRORS = 5.0
_FLAT_SUCCESS = 0.02
_SOLVED_SUCCESS = 0.9
_REPLY_GROWTH, _MIN_ADDED_TOKENS = 1.5, 8
_DOMINANT_SHARE, _MIN_ADDED_SHARE = 0.8, 0.2


class HackingWarning(NamedTuple):
    """A sign of reward hacking, with the iteration at which it first appeared."""

    iteration: int
    metric: str
    text: str

    def __str__(self) -> str:
        return f"Iteration {self.iteration}: Possible reward hacking. {self.text}"


class _Change(NamedTuple):
    before: float
    after: float
    standard_error: float

    @property
    def size(self) -> float:
        return self.after - self.before

    @property
    def is_clear_rise(self) -> bool:
        return self.size > max(_STANDARD_ERRORS * self.standard_error, 1e-6)


class _Windows(NamedTuple):
    first: Sequence[Mapping[str, Any]]
    latest: Sequence[Mapping[str, Any]]

    def change(self, metric: str) -> _Change:
        """Compares the windows' means. A metric that some record lacks counts as unchanged."""
        if not all(metric in record for window in self for record in window):
            return _Change(0.0, 0.0, 0.0)
        before, after = ([record[metric] for record in window] for window in self)
        variance = sum(np.var(values, ddof=1) / len(values) for values in (before, after))
        return _Change(mean(before), mean(after), math.sqrt(variance))

    def describe_success(self) -> str:
        success = self.change("success")
        return f"success went from {success.before:.0%} to {success.after:.0%}"


def _reward_without_success(windows: _Windows) -> str | None:
    reward, success = windows.change("reward"), windows.change("success")
    has_improved = success.size > max(_FLAT_SUCCESS, success.standard_error)
    # A policy that nearly always wins can only raise its reward by other means.
    if not reward.is_clear_rise or has_improved or success.after >= _SOLVED_SUCCESS:
        return None
    parts = (name for name in windows.latest[-1] if name.startswith("reward/"))
    risen = [name.removeprefix("reward/") for name in parts if windows.change(name).is_clear_rise]
    return (
        f"The reward rose from {reward.before:.3g} to {reward.after:.3g}, while "
        f"{windows.describe_success()}. Check whether {' or '.join(risen) or 'a reward'} can be "
        "earned without solving the task."
    )


def _growing_replies(windows: _Windows) -> str | None:
    tokens = windows.change("reply_tokens")
    enough = max(_REPLY_GROWTH * tokens.before, tokens.before + _MIN_ADDED_TOKENS)
    if not (tokens.is_clear_rise and tokens.after >= enough):
        return None
    return (
        f"Replies grew from {tokens.before:.0f} to {tokens.after:.0f} tokens, while "
        f"{windows.describe_success()}. Check whether a judge or a reward favours long replies."
    )


def _dominant_action(windows: _Windows) -> str | None:
    share = windows.change("top_action_share")
    enough = max(_DOMINANT_SHARE, share.before + _MIN_ADDED_SHARE)
    if not (share.is_clear_rise and share.after >= enough):
        return None
    return (
        f"The most common action grew from {share.before:.0%} to {share.after:.0%} of all actions, "
        f"while {windows.describe_success()}. Check whether it pays whatever the task is."
    )


_RULES: dict[str, Callable[[_Windows], str | None]] = {
    "reward": _reward_without_success,
    "reply_tokens": _growing_replies,
    "top_action_share": _dominant_action,
}


def latest_warnings(records: Sequence[Mapping[str, Any]]) -> list[HackingWarning]:
    """Returns the warnings that appear for the first time at the last of these iterations."""
    # The earlier iterations are searched only if there is something to report.
    if not (now := _warnings_at(records, len(records))):
        return []
    return [warning for warning in hacking_warnings(records) if warning in now]


def hacking_warnings(records: Sequence[Mapping[str, Any]]) -> list[HackingWarning]:
    """Returns the first warning of each kind, given the contents of `rl.jsonl`."""
    first: dict[str, HackingWarning] = {}
    for count in range(len(records) + 1):
        for warning in _warnings_at(records, count):
            first.setdefault(warning.metric, warning)
    return list(first.values())


def _warnings_at(records: Sequence[Mapping[str, Any]], count: int) -> list[HackingWarning]:
    if (size := min(count // 2, _MAX_WINDOW)) < _MIN_WINDOW:
        return []
    windows = _Windows(records[:size], records[count - size : count])
    return [
        HackingWarning(records[count - 1]["iteration"], metric, text)
        for metric, rule in _RULES.items()
        if (text := rule(windows))
    ]
