"""Groups a model's failed episodes by cause and by task type, the largest group first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trimtab.episodes import mean
from trimtab.evaluation.intervals import success_interval
from trimtab.tracking.causes import CUT_REPLIES, REPEATS, Cause, CauseKind
from trimtab.tracking.stored_episodes import StoredEpisode

_MIN_TASKS_OF_TYPE = 3

# Each cause's title, and what to do about it.
_DESCRIPTIONS: dict[CauseKind, tuple[str, str]] = {
    "tool_error": ("An action returns an error", "Check the tool, and what the model passes it."),
    "env_error": ("An error ends the episode", "It is not scored. Fix what the message names."),
    "agent_error": ("The agent crashes", "Run the agent by itself on one of these tasks."),
    "reply_limit": (
        "Replies are cut off",
        "Raise rollout.max_reply_tokens, or your agent's limit.",
    ),
    "invalid_format": ("Replies are invalid", "Check the instructions, or add demonstrations."),
    "repeated_action": (
        "It repeats an action",
        f"It got the same result {REPEATS} times. Check that the prompt shows its history.",
    ),
    "turn_limit": ("It runs out of turns", "If it was making progress, raise rollout.max_turns."),
    "prompt_limit": ("The prompt gets too long", "Raise rollout.max_prompt_tokens."),
    "void": ("The environment voids the episode", "These episodes are never trained on."),
    "diverged": ("The model's logits are not finite", "Lower the learning rate."),
    "wrong_result": ("It ends with a wrong result", "Nothing else went wrong. Read a few."),
}


@dataclass(frozen=True)
class FailureGroup:
    """The failed episodes that share a cause, or a task type that is rarely won."""

    kind: str
    """The kind of cause, or `task_type`."""
    key: str
    """The cause as `trimtab episodes --cause` takes it, or the task type."""
    title: str
    count: int
    evidence: str
    advice: str
    example: str | None = None


def title_of(cause: Cause) -> str:
    if cause.tool and cause.kind == "agent_error":
        return f"The agent crashes after calling “{cause.tool}”"
    if cause.tool:
        return f"The tool “{cause.tool}” fails"
    return _DESCRIPTIONS[cause.kind][0]


def group_failures(episodes: Sequence[StoredEpisode]) -> list[FailureGroup]:
    """Groups one model's failed episodes. An episode may be in several groups."""
    groups = [*_by_cause(episodes), *_by_type(episodes)]
    # `wrong_result` only says that no cause was found, so it comes last however large it is.
    return sorted(groups, key=lambda group: (group.kind == "wrong_result", -group.count))


def most_telling(groups: Sequence[FailureGroup], count: int) -> list[FailureGroup]:
    """Picks `count` of the sorted groups, so that many of one kind do not hide another kind."""
    seen: Counter[str] = Counter()
    ranks = []
    for group in groups:
        ranks.append(seen[group.kind] if group.kind != "wrong_result" else len(groups))
        seen[group.kind] += 1
    chosen = sorted(range(len(groups)), key=ranks.__getitem__)[:count]
    return [groups[index] for index in sorted(chosen)]


def _by_cause(episodes: Sequence[StoredEpisode]) -> Iterator[FailureGroup]:
    failed: defaultdict[str, list[Cause]] = defaultdict(list)
    for episode in episodes:
        for cause in () if episode.success else episode.causes:
            failed[str(cause)].append(cause)
    wins = [episode for episode in episodes if episode.success]
    in_wins = Counter(str(cause) for episode in wins for cause in episode.causes)
    for key, causes in failed.items():
        evidence = _evidence(causes[0], episodes)
        if in_wins[key]:
            evidence += f" It also happened in {in_wins[key]:,} of {len(wins):,} wins."
        examples = Counter(cause.example for cause in causes)
        yield FailureGroup(
            kind=causes[0].kind,
            key=key,
            title=title_of(causes[0]),
            count=len(causes),
            evidence=evidence.strip(),
            advice=_DESCRIPTIONS[causes[0].kind][1],
            example=examples.most_common(1)[0][0],
        )


def _evidence(cause: Cause, episodes: Sequence[StoredEpisode]) -> str:
    turns = [turn for episode in episodes for turn in episode.turns]
    if cause.tool:
        calls = [call for turn in turns for call in turn.calls if call.name == cause.tool]
        if cause.kind == "agent_error":
            crashes = sum(str(cause) in map(str, episode.causes) for episode in episodes)
            return f"A crash followed {crashes:,} of its {len(calls):,} calls."
        return f"{sum(call.failed for call in calls):,} of its {len(calls):,} calls gave an error."
    cut = sum(turn.stop_reason in CUT_REPLIES for turn in turns)
    if cause.kind == "reply_limit":
        return f"{cut:,} of {len(turns):,} replies reached the token limit."
    if cause.kind == "invalid_format":
        invalid = sum(not turn.valid and turn.stop_reason not in CUT_REPLIES for turn in turns)
        return f"{invalid:,} of {len(turns):,} replies were invalid."
    return ""


def success_by_task(episodes: Sequence[StoredEpisode]) -> dict[str, float]:
    """Returns each task's success rate, as `evaluation.json` counts it."""
    outcomes: defaultdict[str, list[bool]] = defaultdict(list)
    for episode in episodes:
        if episode.is_scored:
            outcomes[episode.task_id].append(episode.success)
    return {task: mean(each) for task, each in outcomes.items()}


def _by_type(episodes: Sequence[StoredEpisode]) -> Iterator[FailureGroup]:
    """Yields the types that are never won, or clearly less often than the other tasks."""
    rates, types = success_by_task(episodes), {each.task_id: each.task_type for each in episodes}
    failures = Counter(episode.task_type for episode in episodes if not episode.success)
    by_type: defaultdict[str | None, list[float]] = defaultdict(list)
    for task, rate in rates.items():
        by_type[types[task]].append(rate)
    for name, own in by_type.items():
        if name is None or len(own) < _MIN_TASKS_OF_TYPE:
            continue
        others = [rate for task, rate in rates.items() if types[task] != name]
        if not any(others):
            continue
        if not any(own) or success_interval(own).high < success_interval(others).low:
            yield FailureGroup(
                kind="task_type",
                key=name,
                title=f"It {'rarely' if any(own) else 'never'} wins tasks of type “{name}”",
                count=failures[name],
                evidence=f"It won {mean(own):.0%} of these, and {mean(others):.0%} of the others.",
                advice="Check that they can be won.",
            )
