"""Fits logged episodes to the model and the reply format of a run, and keeps the good ones."""

from dataclasses import dataclass, replace
from pathlib import Path

from trimtab.datasets.importing import Rejection, import_logs
from trimtab.episodes import Episode, StopReason, Turn
from trimtab.errors import EpisodeError
from trimtab.policy.codec import ChatCodec
from trimtab.policy.formats import TagFormat
from trimtab.policy.prompts import PromptBuilder
from trimtab.rollout.demonstrations import Demonstrations, for_cloning, rejection
from trimtab.rollout.settings import CollectSettings, RolloutSettings


@dataclass(frozen=True)
class LogCollector:
    settings: CollectSettings
    limits: RolloutSettings
    prompts: PromptBuilder
    codec: ChatCodec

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
        tokens = self.codec.tokens_for(turn.messages, turn.tools, turn.reply)
        if len(tokens.prompt) > self.limits.max_prompt_tokens:
            return replace(turn, stop_reason=StopReason.PROMPT_LIMIT)
        if len(tokens.reply) > self.limits.max_reply_tokens:
            return replace(turn, stop_reason=StopReason.REPLY_LIMIT)
        return replace(turn, tokens=tokens)
