"""Collects demonstrations for SFT from rollouts or logs, and counts the rejected episodes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.chat.formats import TagFormat
from trimtab.chat.prompts import PromptBuilder
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.datasets.importers import Rejection, identity, import_logs
from trimtab.episodes import Episode, Group, Row, StopReason, Task, Turn, in_part
from trimtab.errors import DataError, EpisodeError
from trimtab.rollout.groups import EpisodeCache, GroupRollouts, describe_first_error
from trimtab.rollout.settings import CollectSettings, RolloutSettings
from trimtab.rollout.source import Actor
from trimtab.utils.hashing import derive_seed

_EPISODES_PER_BATCH = 512
_HINTS = {
    "error": "Run `trimtab check-env` to see why.",
    "crashed": "The agent crashed on the replies. Run `trimtab check-env` to see where.",
    "prompt_too_long": "Raise rollout.max_prompt_tokens, or lower prompt.history.",
    "reply_too_long": "Raise rollout.max_reply_tokens.",
    "refused_by_template": (
        "The model's chat template cannot write these turns. If it takes one call at a time, set "
        "parallel_tool_calls to false in collect.teacher.options."
    ),
    "bad_format": (
        "Set collect.constrained to true or collect.source to expert, or raise "
        "rollout.max_reply_tokens. For replies with Thought: and Action:, set collect.replies."
    ),
    "failed": (
        "Raise collect.attempts, collect.tasks or rollout.max_turns, "
        "or set collect.source to logs, teacher or expert. An episode succeeds only if an "
        "environment's Step, or an agent's check, says so."
    ),
    "low_score": "Lower collect.min_score.",
}


@dataclass(frozen=True)
class Demonstrations:
    """Holds the episodes that passed the filters, and the number rejected for each reason."""

    kept: list[Episode] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)
    lines: list[int] = field(default_factory=list)
    """For logs, the line of each kept episode."""

    def in_part(self, part: str) -> "Demonstrations":
        """Returns them with the task ids that a mixture gives to this part's tasks."""
        kept = [replace(each, task_id=in_part(part, each.task_id)) for each in self.kept]
        return replace(self, kept=kept)

    def require_any(self, details: str = "") -> None:
        """Raises a DataError if no episode was kept, with a hint for the most common reason."""
        if not self.kept:
            reasons = self.rejected.most_common()
            counts = ", ".join(f"{count} {reason}" for reason, count in reasons)
            hint = _HINTS.get(reasons[0][0], "") if reasons else ""
            raise DataError(f"No episode was kept ({counts or 'none found'}). {hint}{details}")


def collect_demonstrations(
    rollouts: GroupRollouts,
    actor: Actor,
    tasks: Sequence[Task],
    settings: CollectSettings,
    seed: int,
    callback: Callback = NO_CALLBACK,
    episode_cache: EpisodeCache | None = None,
) -> Demonstrations:
    """Rolls out `actor` on the tasks, and keeps the episodes that pass the `collect` filters.

    Args:
        rollouts: Runs the episodes.
        actor: The policy, the expert or a teacher.
        tasks: The training tasks. Only the first `settings.tasks` are used.
        settings: The number of attempts per task, and the filters.
        seed: The run's seed.
        callback: Receives the progress, and the first error.
        episode_cache: Stores finished episodes, so that an interrupted collection can resume.
    """
    demos = Demonstrations()
    tasks = tasks[: settings.tasks]
    tasks_per_batch = max(1, _EPISODES_PER_BATCH // settings.attempts)
    full_batch = min(tasks_per_batch, len(tasks)) * settings.attempts
    errors: list[Episode] = []
    rollout_seed = derive_seed(seed, "collect")
    callback.on_progress("collect", 0, len(tasks))
    for start in range(0, len(tasks), tasks_per_batch):
        batch = tasks[start : start + tasks_per_batch]
        for group in rollouts.rollout(
            actor, batch, settings.attempts, rollout_seed, episode_cache, full_batch
        ):
            _filter_group(group, settings, demos)
            errors += group.errors
        callback.on_progress("collect", start + len(batch), len(tasks), f"{len(demos.kept)} kept")
    if errors:
        callback.on_message(
            f"Episodes that ended in an error are left out. {describe_first_error(errors)}"
        )
    demos.require_any()
    return demos


def _filter_group(group: Group, settings: CollectSettings, demos: Demonstrations) -> None:
    seen: set[tuple[str, ...]] = set()
    for episode in (*group.episodes, *group.errors):
        replies = tuple(turn.reply for turn in episode.turns)
        if reason := _rejection_reason(episode, settings) or (
            "duplicate" if replies in seen else None
        ):
            demos.rejected[reason] += 1
            continue
        seen.add(replies)
        demos.kept.append(_mark_trainable_turns(episode))


def _mark_trainable_turns(episode: Episode) -> Episode:
    turns = (replace(turn, train=_is_trainable(turn)) for turn in episode.turns)
    return replace(episode, turns=tuple(turns))


def _is_trainable(turn: Turn) -> bool:
    is_too_long = turn.stop_reason is StopReason.REPLY_LIMIT and turn.tokens is None
    return turn.train and turn.valid and not is_too_long


def _rejection_reason(episode: Episode, settings: CollectSettings) -> str | None:
    """Returns why the episode is unsuitable for SFT, or None to keep it."""
    valid = sum(turn.valid for turn in episode.turns)
    if episode.error:
        return "error" if episode.is_error else "crashed"
    if episode.stop_reason is StopReason.PROMPT_LIMIT:
        return "prompt_too_long"
    if episode.stop_reason is StopReason.TEMPLATE_LIMIT:
        return "refused_by_template"
    if not episode.turns:
        return "failed"
    if not valid or valid < settings.min_valid_share * len(episode.turns):
        invalid = [turn for turn in episode.turns if not turn.valid]
        is_cut = all(turn.stop_reason is StopReason.REPLY_LIMIT for turn in invalid)
        return "reply_too_long" if is_cut and not any(t.tokens for t in invalid) else "bad_format"
    if settings.require_success and not episode.success:
        return "failed"
    if settings.min_score is not None and episode.score < settings.min_score:
        return "low_score"
    if any(map(_is_trainable, episode.turns)):
        return None
    return (
        "reply_too_long"
        if any(turn.train and turn.valid for turn in episode.turns)
        else "bad_format"
    )


@dataclass(frozen=True)
class LogCollector:
    """Imports logged conversations as demonstrations, in the run's prompt format."""

    settings: CollectSettings
    limits: RolloutSettings
    prompts: PromptBuilder
    chat_tokenizer: ChatTokenizer
    callback: Callback = NO_CALLBACK

    def collect(
        self, path: Path, limit: int | None = None, may_be_empty: bool = False
    ) -> tuple[Demonstrations, list[Rejection]]:
        """Returns the demonstrations in the file at `path`, and the records that were rejected.

        With a `limit`, reading stops once that many are kept.
        Unless `may_be_empty`, it is an error if there is no demonstration.
        """
        reply_format = self.prompts.format
        is_react = self.settings.replies == "react" and isinstance(reply_format, TagFormat)
        tags = TagFormat(self.prompts.settings.thinking) if is_react else None
        demos, rejections, unfit = Demonstrations(), list[Rejection](), list[str]()
        first_lines: dict[int, int] = {}
        with closing(import_logs(path, tags, self.callback)) as items:
            for item in items:
                if isinstance(item, Rejection):
                    rejections.append(item)
                    continue
                line, episode = item
                if isinstance(prepared := self.prepare(line, episode), Rejection):
                    rejections.append(prepared)
                elif (first := first_lines.setdefault(identity(episode), line)) != line:
                    rejections.append(Rejection(line, "duplicate", f"of line {first}"))
                else:
                    demos.kept.append(prepared)
                    demos.lines.append(line)
                    unfit += unfit_replies(line, episode, prepared)
                if len(demos.kept) == limit:
                    break
        demos.rejected.update(each.reason for each in rejections)
        if not may_be_empty:
            demos.require_any(
                f" The first rejected record: {path}, {rejections[0]}" if rejections else ""
            )
        if unfit:
            self.callback.on_message(
                f"{len(unfit)} of the replies in the kept episodes do not fit this run, and are "
                f"not trained on. The first is in {path}, {unfit[0]}"
            )
        return demos, rejections

    def prepare(self, line: int, episode: Episode) -> Episode | Rejection:
        """Returns an imported episode as SFT will get it, or why the filters reject it."""
        try:
            prepared = replace(episode, turns=tuple(map(self._prepare_turn, episode.turns)))
        except EpisodeError as error:
            return Rejection(line, "refused_by_template", str(error))
        if any(turn.stop_reason is StopReason.PROMPT_LIMIT for turn in prepared.turns):
            prepared = replace(prepared, stop_reason=StopReason.PROMPT_LIMIT)
        if not (reason := _rejection_reason(prepared, self.settings)):
            return _mark_trainable_turns(prepared)
        faults = (turn.invalid_reason for turn in prepared.turns if turn.invalid_reason)
        return Rejection(line, reason, next(faults, "") if reason == "bad_format" else "")

    def _prepare_turn(self, turn: Turn) -> Turn:
        """Tokenizes a logged turn, adding the run's system message and tools if it has none."""
        system = {"role": "system", "content": self.prompts.system}
        has_system = turn.messages[0]["role"] in ("system", "developer") or not self.prompts.system
        messages = turn.messages if has_system else (system, *turn.messages)
        tools = turn.tools or self.prompts.tools
        reason = turn.invalid_reason or self.prompts.format.parse(turn.reply, tools).invalid_reason
        turn = replace(turn, messages=messages, tools=tools, tokens=None)
        turn = replace(turn, valid=turn.valid and not reason, invalid_reason=reason)
        if not (turn.train and turn.valid):
            return turn
        tokenizer, limits = self.chat_tokenizer, self.limits
        if tokenizer.encode_prompt_within(messages, tools, limits.max_prompt_tokens) is None:
            return replace(turn, stop_reason=StopReason.PROMPT_LIMIT)
        if not tokenizer.is_far_longer(turn.reply, limits.max_reply_tokens):
            tokens = tokenizer.tokens_for(messages, tools, turn.reply)
            if len(tokens.reply) <= limits.max_reply_tokens:
                return replace(turn, tokens=tokens)
        return replace(turn, stop_reason=StopReason.REPLY_LIMIT)


def unfit_replies(line: int, imported: Episode, prepared: Episode) -> Iterator[str]:
    """Says where and why `LogCollector.prepare` took each reply out of the loss."""
    for number, (given, turn) in enumerate(zip(imported.turns, prepared.turns, strict=True), 1):
        if given.train and not turn.train:
            reason = turn.invalid_reason or "It is longer than rollout.max_reply_tokens."
            yield f"line {line}, reply {number}: {reason}"


def training_rows(
    episodes: Sequence[Episode], chat_tokenizer: ChatTokenizer, callback: Callback = NO_CALLBACK
) -> list[Row]:
    """Returns a row for each trained turn, and says if the template cannot write some episodes.

    That can happen when the model is not the one that the demonstrations were collected for.
    """
    rows, errors = list[Row](), list[str]()
    for episode in episodes:
        try:
            rows += [chat_tokenizer.row(turn) for turn in episode.turns if turn.train]
        except EpisodeError as error:
            errors.append(f"task {episode.task_id}: {error}")
    if errors:
        message = (
            f"The model's chat template cannot write {len(errors)} of {len(episodes)} "
            f"demonstrations, so they are left out. The first is {errors[0]}"
        )
        if not rows:
            raise DataError(message)
        callback.on_message(message)
    return rows
