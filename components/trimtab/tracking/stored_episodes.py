"""Stores episodes for people and scripts to read, as one JSON object a line.

Unlike the Parquet file of demonstrations, it holds no token ids, and cannot be trained on. Messages
name their pictures by hash. Each PNG is under `pngs`, in base64, on the first line that shows it.
"""

import base64
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from operator import not_
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, field_serializer

from trimtab.episodes import Episode, Group, Message, Turn, mean
from trimtab.errors import DataError, ImageError
from trimtab.images import (
    Image,
    ImageTable,
    content_text,
    image_part,
    images_of,
    map_images,
    take_new,
    with_images,
)
from trimtab.tracking.causes import Call, Cause, calls_of, find_causes, observation_of, text_of
from trimtab.utils.files import FORMAT_VERSION, atomic_write, read_jsonl

MODELS = ("base", "sft", "rl")

_TEXT_FIELDS: dict[str, Any] = {
    "error": True,
    "ending": True,
    "ending_images": True,
    "causes": {"__all__": {"example"}},
    "turns": {
        "__all__": {
            **dict.fromkeys(
                ("messages", "observation", "reply", "actions", "invalid_reason"), True
            ),
            "calls": {"__all__": {"arguments", "result"}},
        }
    },
}


class StoredTurn(BaseModel):
    """One request to the model, and what came of its reply."""

    shared_messages: int
    """How many messages the prompt starts with that the previous turn's also did."""
    messages: list[Message] = []
    """The rest of the prompt."""
    observation: str | None = None
    reply: str | None = None
    actions: list[str] = []
    calls: list[Call]
    rewards: dict[str, float]
    advantage: float | None
    valid: bool
    invalid_reason: str = ""
    stop_reason: str
    prompt_tokens: int | None
    reply_tokens: int | None

    @field_serializer("messages")
    def _name_images(self, messages: list[Message]) -> list[Message]:
        return map_images(messages, lambda image: image_part(image.hash))


class StoredEpisode(BaseModel):
    """An episode, with its task and with what went wrong in it."""

    task_id: str
    task_type: str | None
    part: str = Field(default="", exclude_if=not_)
    """The part of a mixture that the task belongs to."""
    model: str | None
    """`base`, `sft` or `rl` for a test episode."""
    iteration: int | None
    """The RL iteration, for a training episode."""
    group: int
    """The group's position in the evaluation or the iteration."""
    success: bool
    reward: float
    score: float
    rewards: dict[str, float]
    """Each named reward, before its weight."""
    stop_reason: str
    error: str | None = None
    ending: str = ""
    """The environment's last observation, or the agent's result."""
    ending_images: list[Image] = []
    causes: list[Cause]
    turns: list[StoredTurn]

    @field_serializer("ending_images")
    def _name_images(self, images: list[Image]) -> list[str]:
        return [image.hash for image in images]

    @property
    def images(self) -> list[Image]:
        """The distinct pictures, in the order in which they were shown."""
        shown = images_of(message for turn in self.turns for message in turn.messages)
        return list(dict.fromkeys([*shown, *self.ending_images]))

    @property
    def is_scored(self) -> bool:
        """An episode in which the environment raised counts in no success rate."""
        return self.stop_reason != "error"

    @property
    def result(self) -> str:
        return "error" if not self.is_scored else "won" if self.success else "lost"

    @property
    def opening(self) -> str:
        """The last message of the first prompt, which usually states the task."""
        return text_of(self.turns[0].messages[-1]) if self.turns and self.turns[0].messages else ""

    @property
    def advantage(self) -> float | None:
        """The mean advantage of the turns that were trained on, if any were."""
        known = [turn.advantage for turn in self.turns if turn.advantage is not None]
        return mean(known) if known else None

    def prompts(self) -> Iterator[list[Message]]:
        """Yields each turn's whole prompt."""
        prompt: list[Message] = []
        for turn in self.turns:
            yield (prompt := prompt[: turn.shared_messages] + turn.messages)

    def without_text(self) -> "StoredEpisode":
        """Returns a copy without anything that the model, the task or a tool said."""
        return StoredEpisode.model_validate(self.model_dump(exclude=_TEXT_FIELDS))

    def to_json(self, images: Sequence[Image] = ()) -> str:
        """Returns one line, which holds the PNGs of `images` and only the hashes of the others."""
        record = self.model_dump(exclude=None if self.ending_images else {"ending_images"})
        if images:
            record["pngs"] = {image.hash: base64.b64encode(image.png).decode() for image in images}
        return json.dumps({"format_version": FORMAT_VERSION, **record}, ensure_ascii=False)


def to_stored(
    groups: Sequence[Group], with_text: bool, model: str | None = None, iteration: int | None = None
) -> Iterator[StoredEpisode]:
    """Yields every episode of the groups, including those that ended in an error.

    Args:
        groups: The groups of an evaluation or of an iteration.
        with_text: The setting `tracking.episode_text`.
        model: The model that was evaluated.
        iteration: The iteration that trained on the groups.
    """
    for position, group in enumerate(groups):
        for episode in map(_with_printable_error, (*group.episodes, *group.errors)):
            calls = [calls_of(episode, index) for index in range(len(episode.turns))]
            stored = StoredEpisode(
                task_id=group.task.id,
                task_type=group.task.type,
                part=group.task.part,
                model=model,
                iteration=iteration,
                group=position,
                success=episode.success,
                reward=episode.total_reward,
                score=episode.score,
                rewards=dict(episode.reward_parts),
                stop_reason=episode.stop_reason.value,
                error=episode.error,
                ending=content_text(with_images(episode.ending, episode.ending_images)),
                ending_images=list(episode.ending_images),
                causes=find_causes(episode, calls),
                turns=list(_stored_turns(episode, calls)),
            )
            yield stored if with_text else stored.without_text()


def _with_printable_error(episode: Episode) -> Episode:
    """An error may name a file with a lone surrogate, which UTF-8 cannot hold."""
    error = episode.error and episode.error.encode(errors="backslashreplace").decode()
    return replace(episode, error=error)


def _stored_turns(episode: Episode, calls: list[list[Call]]) -> Iterator[StoredTurn]:
    previous: Sequence[Message] = ()
    for turn, own_calls in zip(episode.turns, calls, strict=True):
        pairs = zip(previous, turn.messages[:-1], strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        previous = turn.messages
        yield _stored_turn(turn, shared, own_calls)


def _stored_turn(turn: Turn, shared: int, calls: list[Call]) -> StoredTurn:
    # JSON cannot hold the advantages of a diverged critic.
    is_finite = turn.advantage is not None and math.isfinite(turn.advantage)
    return StoredTurn(
        shared_messages=shared,
        messages=list(turn.messages[shared:]),
        observation=observation_of(turn),
        reply=turn.reply,
        actions=list(turn.actions),
        calls=calls,
        rewards=dict(turn.rewards),
        advantage=turn.advantage if is_finite else None,
        valid=turn.valid,
        invalid_reason=turn.invalid_reason,
        stop_reason=turn.stop_reason.value,
        prompt_tokens=len(turn.tokens.prompt) if turn.tokens else None,
        reply_tokens=len(turn.tokens.reply) if turn.tokens else None,
    )


def by_interest(episodes: Iterable[StoredEpisode]) -> list[StoredEpisode]:
    """Sorts episodes for a place that may not hold all: RL's, SFT's, training, the base model's."""
    return sorted(episodes, key=lambda episode: ("rl", "sft", None, "base").index(episode.model))


def write_stored(path: Path, episodes: Iterable[StoredEpisode]) -> None:
    """Writes episodes atomically."""
    stored: set[str] = set()
    with atomic_write(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(f"{each.to_json(take_new(each.images, stored))}\n" for each in episodes)


def read_stored(path: Path) -> list[StoredEpisode]:
    """Reads a file that `write_stored` wrote."""
    records = read_jsonl(path)
    try:
        pngs = (pair for record in records for pair in record.pop("pngs", {}).items())
        images = ImageTable({name: base64.b64decode(png) for name, png in pngs})
        return [_restore(record, images) for record in records]
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise DataError(f"{path} holds a damaged episode. {field}: {problem['msg']}.") from error
    except (AttributeError, ImageError, TypeError, ValueError) as error:
        raise DataError(f"{path} holds a damaged episode: {error}.") from error


def _restore(record: dict[str, Any], images: ImageTable) -> StoredEpisode:
    ending_images = list(map(images.get, record.get("ending_images", ())))
    episode = StoredEpisode.model_validate(record | {"ending_images": ending_images})
    for turn in episode.turns:
        turn.messages = images.restore(turn.messages)
    return episode
