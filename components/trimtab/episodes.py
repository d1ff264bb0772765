"""The vocabulary. A Task is played as an Episode of Turns; a Group holds the episodes of one
task; a Row is what the model is trained on."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, Self

from trimtab.utils.hashing import digest

Message = dict[str, Any]

Ids = tuple[int, ...]

Split = Literal["train", "validation", "test"]

SPLITS: tuple[Split, ...] = ("train", "validation", "test")


@dataclass(frozen=True)
class Task:
    """One problem. Two tasks are the same exactly when their ids are."""

    id: str
    data: Mapping[str, Any]
    split: Split | None = None
    """A benchmark's official split. Without one, a hash of the id decides."""

    @classmethod
    def of(cls, /, **data: Any) -> Self:
        """A task whose identity is all of its data."""
        return cls(digest(data), data)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        text = json.dumps(
            {"name": self.name, "arguments": dict(self.arguments)}, ensure_ascii=False
        )
        return text.replace("tool_call>", "tool_call\\u003e")  # It would close the call's own tag.


class StopReason(StrEnum):
    """Why a reply (the first two) or an episode (the rest) ended."""

    END_OF_REPLY = "end_of_reply"
    """The model ended its reply itself."""
    REPLY_LIMIT = "reply_limit"
    """The reply was cut at `rollout.max_reply_tokens`."""
    DONE = "done"
    """The environment ended the episode, in a win or a loss."""
    TURN_LIMIT = "turn_limit"
    """The episode was cut at `rollout.max_turns` or `rollout.max_actions`."""
    PROMPT_LIMIT = "prompt_limit"
    """The next prompt would have been longer than `rollout.max_prompt_tokens`."""
    VOID = "void"
    """The environment ended the episode, and keeps it out of the loss."""
    DIVERGED = "diverged"
    """The policy could not reply, since its logits were not finite."""
    ERROR = "error"
    """The environment or a reward failed. The episode says nothing about the policy."""


@dataclass(frozen=True)
class Tokens:
    """Exactly what the model saw and sampled. Text does not reliably encode back to these."""

    tokenizer: str
    """The hash of the tokenizer that gives the ids their meaning."""
    prompt: Ids
    reply: Ids
    logprobs: tuple[float, ...]
    """The sampler's log-probability of each reply token."""


@dataclass(frozen=True)
class Turn:
    """One observation, one reply and what came of it."""

    messages: tuple[Message, ...]
    """The prompt, before any chat template."""
    observation: str
    state_key: str
    """Equal for turns that acted on the same state."""
    reply: str
    actions: tuple[str, ...]
    rewards: Mapping[str, float]
    valid: bool
    """The reply was well formed and its actions admissible."""
    stop_reason: StopReason = StopReason.END_OF_REPLY
    tokens: Tokens | None = None
    """Absent when the reply did not come from a model of ours."""
    policy_version: int | None = None
    """How many RL iterations had trained the policy that replied."""
    train: bool = True
    tools: tuple[dict[str, Any], ...] = ()
    """The schemas of the tools that the prompt offered."""

    @property
    def reward(self) -> float:
        return sum(self.rewards.values())


@dataclass(frozen=True)
class Episode:
    task_id: str
    turns: tuple[Turn, ...]
    stop_reason: StopReason
    success: bool
    score: float
    """The environment's own measure of the result, or else the plain sum of what it paid."""
    error: str | None = None
    reward_parts: Mapping[str, float] = field(default_factory=dict)
    """The sum of each named reward before its weight. The turns hold them weighted."""

    @property
    def total_reward(self) -> float:
        """The return: undiscounted, and without format penalties."""
        return sum(turn.reward for turn in self.turns)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.tokens.reply) for turn in self.turns if turn.tokens)


@dataclass(frozen=True)
class Group:
    """The episodes of one task, from one initial state."""

    task: Task
    episodes: tuple[Episode, ...]
    errors: tuple[Episode, ...] = field(default=())
    """Episodes that the environment broke, kept apart so that they enter no baseline."""

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def turns_of(episodes: Sequence[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


@dataclass(frozen=True)
class Row:
    """One training sequence, over one turn or many."""

    ids: Ids
    mask: tuple[bool, ...]
    """True on the tokens that the model produced. Never on the first, which nothing predicts."""

    @classmethod
    def of_turn(cls, prompt: Ids, reply: Ids) -> Self:
        return cls(prompt + reply, (False,) * len(prompt) + (True,) * len(reply))

    @property
    def trained_positions(self) -> list[int]:
        return [position for position, trained in enumerate(self.mask) if trained]


def mean(values: Iterable[float]) -> float:
    """0 for no values."""
    listed = list(values)
    return sum(listed) / len(listed) if listed else 0.0


def valid_share(episodes: Sequence[Episode]) -> float:
    return mean(turn.valid for turn in turns_of(episodes))


def reward_parts(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each named reward's mean over episodes, before its weight."""
    names = sorted({name for episode in episodes for name in episode.reward_parts})
    return {name: mean(each.reward_parts.get(name, 0.0) for each in episodes) for name in names}
