"""The data types that all packages share.

Running a `Task` produces an `Episode`, which is a sequence of `Turn`s. A `Group` holds the episodes
of one task, and a `Row` is a token sequence that the model is trained on.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, Self

from trimtab.images import Image
from trimtab.utils.hashing import digest

Message = dict[str, Any]

Ids = tuple[int, ...]

Split = Literal["train", "validation", "test"]

SPLITS: tuple[Split, ...] = ("train", "validation", "test")


@dataclass(frozen=True)
class Task:
    """Describes one problem. Two tasks count as the same exactly when their ids are equal."""

    id: str
    data: Mapping[str, Any]
    split: Split | None = None
    """A benchmark's official split. Without one, a hash of the id decides."""
    part: str = ""
    """The part of a mixture that it belongs to. Trimtab sets it, and an environment never does."""

    @classmethod
    def of(cls, /, **data: Any) -> Self:
        """Creates a task whose id is a hash of its data."""
        return cls(digest(data), data)

    @property
    def type(self) -> str | None:
        """The `type` in its data, by which results are broken down. A mixture's is `PART/TYPE`."""
        kind = self.data.get("type")
        return None if kind is None else in_part(self.part, str(kind))

    def in_part(self, part: str) -> Self:
        """Returns the task as a mixture lists it, with the id `PART/ID`."""
        return replace(self, id=in_part(part, self.id), part=part) if part else self

    @property
    def alone(self) -> Self:
        """The task as its environment knows it, without its part."""
        return replace(self, id=self.id.partition("/")[2], part="") if self.part else self


def in_part(part: str, name: str) -> str:
    """Returns `PART/NAME`. A run with one environment has the part "", which adds nothing."""
    return f"{part}/{name}" if part else name


def part_of(task_id: str) -> str:
    """Returns the part in the id of a mixture's task."""
    return task_id.partition("/")[0]


@dataclass(frozen=True)
class ToolCall:
    """Names a tool and its arguments. Its `str` is the JSON that a reply holds."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        text = json.dumps(
            {"name": self.name, "arguments": dict(self.arguments)}, ensure_ascii=False
        )
        # Unescaped, this text inside an argument would close the call's own tag.
        return text.replace("tool_call>", "tool_call\\u003e")


class StopReason(StrEnum):
    """Says why a reply (the first two values) or an episode (the others) ended."""

    END_OF_REPLY = "end_of_reply"
    """The model ended its reply itself."""
    REPLY_LIMIT = "reply_limit"
    """The reply was cut at `rollout.max_reply_tokens`."""
    MAX_TOKENS = "max_tokens"
    """The reply was cut earlier, at the limit in an agent's request."""
    DONE = "done"
    """The environment ended the episode, in success or failure."""
    TURN_LIMIT = "turn_limit"
    """The episode was cut at `rollout.max_turns` or `rollout.max_actions`."""
    PROMPT_LIMIT = "prompt_limit"
    """The next prompt would have been longer than `rollout.max_prompt_tokens`."""
    TEMPLATE_LIMIT = "template_limit"
    """The student's chat template cannot write the reply of an expert or a teacher."""
    VOID = "void"
    """The environment ended the episode, and keeps it out of the loss."""
    DIVERGED = "diverged"
    """The policy could not reply, since its logits were not finite."""
    CRASHED = "crashed"
    """The user's agent crashed on a reply, and so lost. The episode's `error` says how."""
    ERROR = "error"
    """The environment or a reward failed. The episode says nothing about the policy."""


_MAX_TOKEN_ID = 2**32 - 1


class ImageToken(int):
    """Stands for one slot of a picture among token ids. A slot takes one feature vector.

    In a model's vocabulary, all slots of all pictures have one id. Here that id is only the low 32
    bits, and the bits from 96 upwards are the slot and the picture's whole hash. So whatever
    compares ids, as the prefix tree and the KV caches do, tells pictures apart in any process.
    """

    image: Image
    slot: int
    grid: tuple[int, int] | None
    """The rows and columns of the picture's slots, if position ids follow them (M-RoPE)."""

    @classmethod
    def of(cls, token_id: int, image: Image, slot: int, grid: tuple[int, int] | None) -> Self:
        token = cls((int(image.hash, 16) << 32 | slot + 1) << 96 | token_id)
        token.image, token.slot, token.grid = image, slot, grid
        return token

    @property
    def shift(self) -> int:
        """What it adds to all later positions. Under M-RoPE a picture spans its longer side."""
        rows, columns = self.grid or (1, 1)
        return max(rows, columns) - rows * columns if self.slot + 1 == rows * columns else 0


def has_images(ids: Sequence[int]) -> bool:
    return max(ids, default=0) > _MAX_TOKEN_ID


def vocabulary_ids(ids: Sequence[int]) -> Ids:
    """Returns the ids as a tokenizer knows them, which no longer tell pictures apart."""
    return tuple(each & _MAX_TOKEN_ID for each in ids) if has_images(ids) else tuple(ids)


def position_shift(ids: Sequence[int]) -> int:
    """Returns how far the position after these ids is from their number. It is 0 without M-RoPE."""
    return sum(each.shift for each in ids if isinstance(each, ImageToken)) if has_images(ids) else 0


@dataclass(frozen=True)
class Tokens:
    """Holds the exact ids that the model saw and sampled, which re-encoding may not reproduce."""

    tokenizer: str
    """The hash of the `ChatTokenizer` that produced the ids."""
    prompt: Ids
    """A picture's slots are `ImageToken`s. A file holds only their `vocabulary_ids`."""
    reply: Ids
    logprobs: tuple[float, ...]
    """The sampler's log-probability of each reply token."""


@dataclass(frozen=True)
class Turn:
    """Records one observation, the reply to it, and the resulting actions and rewards."""

    messages: tuple[Message, ...]
    """The prompt, before any chat template."""
    observation: str
    state_key: str
    """A key that is equal for turns that acted on the same state."""
    reply: str
    actions: tuple[str, ...]
    rewards: Mapping[str, float]
    valid: bool
    """Whether the reply was well formed, its actions admissible and its calls fit their tools."""
    stop_reason: StopReason = StopReason.END_OF_REPLY
    tokens: Tokens | None = None
    """The token ids, or None if the reply was never tokenized, as with an endpoint's."""
    policy_version: int | None = None
    """How many RL iterations had trained the policy that replied."""
    train: bool = True
    """Whether the turn enters the loss."""
    tools: tuple[dict[str, Any], ...] = ()
    """The schemas of the tools that the prompt offered."""
    invalid_reason: str = ""
    """Why the turn is not valid. The kind of fault comes first, and any details after a colon."""
    advantage: float | None = None
    """The mean advantage of the reply's tokens, once an RL iteration has computed it."""
    images: tuple[Image, ...] = ()
    """The observation's pictures. `messages` holds them too, with any earlier ones."""

    @property
    def reward(self) -> float:
        return sum(self.rewards.values())

    @property
    def invalid_kind(self) -> str:
        """The start of `invalid_reason`, without the details, which may quote the reply."""
        return self.invalid_reason.partition(":")[0].rstrip(".") or "No reason was given"

    @property
    def observation_key(self) -> str:
        """A key that is equal for turns whose observations have the same text and pictures."""
        return observation_key(self.observation, self.images)


def observation_key(text: str, images: Sequence[Image]) -> str:
    """Returns the text, or a hash if there are pictures, so that no two of them look similar."""
    return digest([text, images]) if images else text


@dataclass(frozen=True)
class Episode:
    """Records one attempt at a task, from the reset to the last turn."""

    task_id: str
    turns: tuple[Turn, ...]
    stop_reason: StopReason
    success: bool
    score: float
    """The environment's own measure of the result, or else the unweighted sum of its rewards."""
    error: str | None = None
    reward_parts: Mapping[str, float] = field(default_factory=dict)
    """The unweighted sum of each named reward. The turns hold the weighted rewards."""
    ending: str = field(default="", compare=False)
    """For people to read: the environment's last observation, or the agent's result."""
    ending_images: tuple[Image, ...] = field(default=(), compare=False)
    """The pictures of that last observation."""

    @property
    def is_error(self) -> bool:
        """Whether it says nothing about the policy, and so enters no baseline and no score."""
        return self.stop_reason is StopReason.ERROR

    @property
    def total_reward(self) -> float:
        """The return: undiscounted, and without format penalties."""
        return sum(turn.reward for turn in self.turns)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.tokens.reply) for turn in self.turns if turn.tokens)


@dataclass(frozen=True)
class Group:
    """Holds the episodes of one task, which all start from the same state."""

    task: Task
    episodes: tuple[Episode, ...]
    errors: tuple[Episode, ...] = field(default=())
    """The episodes that ended in an error. They are kept apart, so that they enter no baseline."""

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def by_part(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """Returns the groups of each part of a mixture, by name. For one environment it is empty."""
    parts: dict[str, list[Group]] = {}
    for group in groups:
        if group.task.part:
            parts.setdefault(group.task.part, []).append(group)
    return dict(sorted(parts.items()))


def turns_of(episodes: Sequence[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


@dataclass(frozen=True)
class Row:
    """Holds one input sequence of the model: a turn, or several whose tokens extend each other."""

    ids: Ids
    mask: tuple[bool, ...]
    """True for the tokens that the model produced. The first is False, as nothing predicts it."""

    @classmethod
    def of_turn(cls, prompt: Ids, reply: Ids) -> Self:
        """Builds a row in which only the reply is trained on."""
        return cls(prompt + reply, (False,) * len(prompt) + (True,) * len(reply))

    @property
    def trained_positions(self) -> list[int]:
        return [position for position, trained in enumerate(self.mask) if trained]


def mean(values: Iterable[float]) -> float:
    """Returns the mean, or 0 if there are no values."""
    listed = list(values)
    return sum(listed) / len(listed) if listed else 0.0


def valid_share(episodes: Sequence[Episode]) -> float:
    """Returns the share of turns that are valid."""
    return mean(turn.valid for turn in turns_of(episodes))


def count_invalid_reasons(groups: Sequence[Group]) -> str:
    """Says how many turns were invalid for each kind of reason, or nothing if all are valid."""
    kinds = Counter(turn.invalid_kind for turn in turns_of(episodes_of(groups)) if not turn.valid)
    return " ".join(f"{kind} ({count})." for kind, count in kinds.most_common())


def reward_parts(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns each named reward's unweighted mean over the episodes."""
    names = sorted({name for episode in episodes for name in episode.reward_parts})
    return {name: mean(each.reward_parts.get(name, 0.0) for each in episodes) for name in names}
