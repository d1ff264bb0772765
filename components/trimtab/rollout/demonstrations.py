"""Collects episodes for behaviour cloning, and counts those that it rejects by reason."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trimtab.episodes import Episode, Group, StopReason, Task
from trimtab.errors import DataError
from trimtab.hashing import derive_seed
from trimtab.reporting import SILENT, Reporter
from trimtab.rollout.actor import Actor
from trimtab.rollout.loop import Rollouts
from trimtab.rollout.settings import CollectSettings

_EPISODES_AT_ONCE = 512
_REMEDIES = {
    "error": "Fix the environment.",
    "prompt_too_long": "Raise rollout.max_prompt_tokens, or lower prompt.history.",
    "bad_format": (
        "Set collect.constrained to true or collect.source to expert, "
        "or raise rollout.max_reply_tokens."
    ),
    "failed": (
        "Raise collect.attempts, collect.tasks or rollout.max_turns, "
        "or set collect.source to expert."
    ),
    "low_score": "Lower collect.min_score.",
}


@dataclass(frozen=True)
class Demonstrations:
    kept: list[Episode]
    rejected: Counter[str]


def collect_demonstrations(
    rollouts: Rollouts,
    actor: Actor,
    tasks: Sequence[Task],
    settings: CollectSettings,
    seed: int,
    reporter: Reporter = SILENT,
) -> Demonstrations:
    found = Demonstrations([], Counter())
    tasks = tasks[: settings.tasks]
    at_once = max(1, _EPISODES_AT_ONCE // settings.attempts)
    reporter.progress("collect", 0, len(tasks))
    for start in range(0, len(tasks), at_once):
        batch = tasks[start : start + at_once]
        for group in rollouts.play(actor, batch, settings.attempts, derive_seed(seed, "collect")):
            _sift(group, settings, found)
        reporter.progress("collect", start + len(batch), len(tasks), f"{len(found.kept)} kept")
    if not found.kept:
        reasons = found.rejected.most_common()
        counts = ", ".join(f"{count} {reason}" for reason, count in reasons)
        raise DataError(f"No episode was kept ({counts}). {_REMEDIES[reasons[0][0]]}")
    return found


def _sift(group: Group, settings: CollectSettings, found: Demonstrations) -> None:
    seen: set[tuple[str, ...]] = set()
    for episode in (*group.episodes, *group.errors):
        replies = tuple(turn.reply for turn in episode.turns)
        if reason := _rejection(episode, settings) or ("duplicate" if replies in seen else None):
            found.rejected[reason] += 1
            continue
        seen.add(replies)
        turns = tuple(replace(turn, train=turn.valid) for turn in episode.turns)
        found.kept.append(replace(episode, turns=turns))


def _rejection(episode: Episode, settings: CollectSettings) -> str | None:
    valid = sum(turn.valid for turn in episode.turns)
    if episode.error:
        return "error"
    if episode.stop_reason is StopReason.PROMPT_LIMIT:
        return "prompt_too_long"
    if not episode.turns:
        return "failed"
    if not valid or valid < settings.min_valid_share * len(episode.turns):
        return "bad_format"
    if settings.require_success and not episode.success:
        return "failed"
    if settings.min_score is not None and episode.score < settings.min_score:
        return "low_score"
    return None
