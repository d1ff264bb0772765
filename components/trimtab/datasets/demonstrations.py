"""Collects episodes for behaviour cloning, and counts those that it rejects by reason."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.chat.formats import TagFormat
from trimtab.chat.prompts import PromptBuilder
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.datasets.importers import Rejection, import_logs
from trimtab.episodes import Episode, Group, StopReason, Task, Turn
from trimtab.errors import DataError, EpisodeError
from trimtab.rollout.scheduler import EpisodeCache, Rollouts
from trimtab.rollout.settings import CollectSettings, RolloutSettings
from trimtab.rollout.source import Actor
from trimtab.utils.hashing import derive_seed

_EPISODES_AT_ONCE = 512
_REMEDIES = {
    "error": "Run `trimtab check-env` to see why.",
    "prompt_too_long": "Raise rollout.max_prompt_tokens, or lower prompt.history.",
    "reply_too_long": "Raise rollout.max_reply_tokens.",
    "bad_format": (
        "Set collect.constrained to true or collect.source to expert, or raise "
        "rollout.max_reply_tokens. For replies with Thought: and Action:, set collect.replies."
    ),
    "failed": (
        "Raise collect.attempts, collect.tasks or rollout.max_turns, "
        "or set collect.source to expert."
    ),
    "low_score": "Lower collect.min_score.",
}


@dataclass(frozen=True)
class Demonstrations:
    kept: list[Episode] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)

    def require_some(self, advice: str = "") -> None:
        if not self.kept:
            reasons = self.rejected.most_common()
            counts = ", ".join(f"{count} {reason}" for reason, count in reasons)
            remedy = _REMEDIES.get(reasons[0][0], "") if reasons else ""
            raise DataError(f"No episode was kept ({counts or 'none found'}). {remedy}{advice}")


def collect_demonstrations(
    rollouts: Rollouts,
    actor: Actor,
    tasks: Sequence[Task],
    settings: CollectSettings,
    seed: int,
    callback: Callback = NO_CALLBACK,
    episode_cache: EpisodeCache | None = None,
) -> Demonstrations:
    found = Demonstrations()
    tasks = tasks[: settings.tasks]
    at_once = max(1, _EPISODES_AT_ONCE // settings.attempts)
    callback.on_progress("collect", 0, len(tasks))
    for start in range(0, len(tasks), at_once):
        batch = tasks[start : start + at_once]
        luck = derive_seed(seed, "collect")
        for group in rollouts.rollout(actor, batch, settings.attempts, luck, episode_cache):
            _sift(group, settings, found)
        callback.on_progress("collect", start + len(batch), len(tasks), f"{len(found.kept)} kept")
    found.require_some()
    return found


def _sift(group: Group, settings: CollectSettings, found: Demonstrations) -> None:
    seen: set[tuple[str, ...]] = set()
    for episode in (*group.episodes, *group.errors):
        replies = tuple(turn.reply for turn in episode.turns)
        if reason := rejection(episode, settings) or ("duplicate" if replies in seen else None):
            found.rejected[reason] += 1
            continue
        seen.add(replies)
        found.kept.append(for_cloning(episode))


def for_cloning(episode: Episode) -> Episode:
    turns = (replace(turn, train=_is_clonable(turn)) for turn in episode.turns)
    return replace(episode, turns=tuple(turns))


def _is_clonable(turn: Turn) -> bool:
    is_too_long = turn.stop_reason is StopReason.REPLY_LIMIT and turn.tokens is None
    return turn.train and turn.valid and not is_too_long


def rejection(episode: Episode, settings: CollectSettings) -> str | None:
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
    if any(map(_is_clonable, episode.turns)):
        return None
    return (
        "reply_too_long"
        if any(turn.train and turn.valid for turn in episode.turns)
        else "bad_format"
    )


@dataclass(frozen=True)
class LogCollector:
    settings: CollectSettings
    limits: RolloutSettings
    prompts: PromptBuilder
    chat_tokenizer: ChatTokenizer

    def collect(self, path: Path) -> tuple[Demonstrations, list[Rejection]]:
        reply_format = self.prompts.format
        is_react = self.settings.replies == "react" and isinstance(reply_format, TagFormat)
        found, rejections = Demonstrations(), list[Rejection]()
        for item in import_logs(
            path, TagFormat(self.prompts.settings.thinking) if is_react else None
        ):
            sifted = item if isinstance(item, Rejection) else self._sift(*item)
            if isinstance(sifted, Rejection):
                rejections.append(sifted)
                found.rejected[sifted.reason] += 1
            else:
                found.kept.append(sifted)
        found.require_some(f" The first: {path}, {rejections[0]}" if rejections else "")
        return found, rejections

    def _sift(self, line: int, episode: Episode) -> Episode | Rejection:
        try:
            fitted = replace(episode, turns=tuple(map(self._fit, episode.turns)))
        except EpisodeError as error:
            return Rejection(line, "refused_by_template", str(error))
        if any(turn.stop_reason is StopReason.PROMPT_LIMIT for turn in fitted.turns):
            fitted = replace(fitted, stop_reason=StopReason.PROMPT_LIMIT)
        reason = rejection(fitted, self.settings)
        return Rejection(line, reason) if reason else for_cloning(fitted)

    def _fit(self, turn: Turn) -> Turn:
        """A log's own system message and tools stay. Where it has none, it gets the run's."""
        system = {"role": "system", "content": self.prompts.system}
        has_system = turn.messages[0]["role"] == "system"
        turn = replace(
            turn,
            messages=turn.messages if has_system else (system, *turn.messages),
            tools=turn.tools or self.prompts.tools,
            valid=turn.valid and self.prompts.format.parse(turn.reply).well_formed,
            tokens=None,
        )
        if not (turn.train and turn.valid):
            return turn
        tokens = self.chat_tokenizer.tokens_for(turn.messages, turn.tools, turn.reply)
        if len(tokens.prompt) > self.limits.max_prompt_tokens:
            return replace(turn, stop_reason=StopReason.PROMPT_LIMIT)
        if len(tokens.reply) > self.limits.max_reply_tokens:
            return replace(turn, stop_reason=StopReason.REPLY_LIMIT)
        return replace(turn, tokens=tokens)
