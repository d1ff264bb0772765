"""Measures an agent's first episodes against the settings, for `trimtab check-env`."""

from collections.abc import Iterator, Sequence
from statistics import median_low

from trimtab.algorithms.filters import is_flat
from trimtab.envs.checker import Check, describe_images
from trimtab.episodes import (
    Episode,
    Group,
    StopReason,
    count_invalid_reasons,
    episodes_of,
    turns_of,
)
from trimtab.rollout.settings import RolloutSettings


def check_episodes(
    groups: Sequence[Group], limits: RolloutSettings, max_cut: float, needs_contrast: bool
) -> Iterator[Check]:
    """Yields what the episodes show. After errors or without turns, nothing else is measured.

    Args:
        groups: Several episodes for each of a few tasks.
        limits: The limits that they ran under.
        max_cut: The share of replies or episodes that a token limit may cut.
        needs_contrast: Whether training will depend on this model's own successes.
    """
    episodes, errors = episodes_of(groups), [each for group in groups for each in group.errors]
    if errors:
        first, total = errors[0], len(episodes) + len(errors)
        note = f"{len(errors)} of {total} failed. In task {first.task_id}, {first.error}"
        yield Check("episodes", False, note)
        return
    crashed = [each for each in episodes if each.stop_reason is StopReason.CRASHED]
    note = f"{len(episodes)} ran, and {sum(each.success for each in episodes)} won"
    note += describe_images(episodes)
    if crashed:
        note += f". {len(crashed)} crashed, and so lost. The first time, {crashed[0].error}"
    if len(crashed) == len(episodes):
        note += ". If the replies are to blame, run until sft and check with --model models/sft"
    yield Check("episodes", len(crashed) < len(episodes), note)
    yield _check_prompts(episodes, limits, max_cut)
    if turns_of(episodes):
        yield _check_replies(groups, limits, max_cut, needs_contrast)
        yield _check_turns(episodes, limits)
        yield _check_contrast(groups, needs_contrast)


def _spread(values: Sequence[int], unit: str) -> str:
    return f"median {median_low(values)} and at most {max(values)} {unit}" if values else "none fit"


def _check_prompts(episodes: Sequence[Episode], limits: RolloutSettings, max_cut: float) -> Check:
    lengths = [len(turn.tokens.prompt) for turn in turns_of(episodes) if turn.tokens]
    note = f"{_spread(lengths, 'tokens')} (rollout.max_prompt_tokens: {limits.max_prompt_tokens})"
    if cut := sum(each.stop_reason is StopReason.PROMPT_LIMIT for each in episodes):
        note += f". {cut} episodes ended on a longer prompt, so raise it"
    return Check("prompts", cut <= max_cut * len(episodes), note)


def _check_replies(
    groups: Sequence[Group], limits: RolloutSettings, max_cut: float, is_strict: bool
) -> Check:
    turns = turns_of(episodes_of(groups))
    lengths = [len(turn.tokens.reply) for turn in turns if turn.tokens]
    note = f"{_spread(lengths, 'tokens')} (rollout.max_reply_tokens: {limits.max_reply_tokens})"
    if at_limit := sum(turn.stop_reason is StopReason.REPLY_LIMIT for turn in turns):
        note += f". {at_limit} of {len(turns)} were cut there, so raise it"
    if cut := sum(turn.stop_reason is StopReason.MAX_TOKENS for turn in turns):
        note += f". {cut} of {len(turns)} were cut at the agent's own max_tokens"
    if invalid := sum(not turn.valid for turn in turns):
        note += f". {invalid} of {len(turns)} were invalid. {count_invalid_reasons(groups)}"
    return Check("replies", at_limit <= max_cut * len(turns) or not is_strict, note)


def _check_turns(episodes: Sequence[Episode], limits: RolloutSettings) -> Check:
    counts = [len(each.turns) for each in episodes]
    note = f"{_spread(counts, 'an episode')} (rollout.max_turns: {limits.max_turns})"
    if cut := sum(each.stop_reason is StopReason.TURN_LIMIT for each in episodes):
        note += f". {cut} episodes were stopped there"
    return Check("turns", True, note)


def _check_contrast(groups: Sequence[Group], is_needed: bool) -> Check:
    varied = sum(not is_flat(group) for group in groups)
    note = f"in {varied} of {len(groups)} tasks, some episodes earned more than others"
    if not varied and not is_needed:
        note += ". RL needs some, so the warm start must bring them"
    elif not varied:
        wins_all = all(each.success for each in episodes_of(groups))
        remedy = "a stronger model, partial credit, or a warm start from logs or a teacher"
        note += f", so RL has nothing to learn from. Try {'harder tasks' if wins_all else remedy}"
    return Check("contrast", bool(varied) or not is_needed, note)
