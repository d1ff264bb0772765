"""What the episode loop asks of whoever replies in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trimtab.episodes import Group, Message, StopReason, Task, Tokens, ToolCall
from trimtab.errors import EpisodeError


@dataclass(frozen=True)
class ActorRequest:
    """An episode's request for its next reply."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...]
    admissible: tuple[str, ...] | None
    seed: int
    expert_action: str | ToolCall | None = None
    """The expert's action, for an actor whose `follows_expert` is true."""
    group: int = 0
    """Equal for the episodes of one group."""


@dataclass(frozen=True)
class Reply:
    text: str
    stop_reason: StopReason = StopReason.END_OF_REPLY
    tokens: Tokens | None = None
    policy_version: int | None = None


Response = Reply | StopReason | EpisodeError
"""A reply, or the reason why the episode must end without one."""


class Actor(Protocol):
    """Whatever replies in an episode: the policy, an expert, an endpoint or a person."""

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        """Returns one response for each request, in order."""


class EpisodeSource(Protocol):
    """Produces episodes. The trainer, validation and evaluation depend on nothing else."""

    def rollout(
        self, actor: Actor, tasks: Sequence[Task], group_size: int, seed: int
    ) -> list[Group]:
        """Runs `group_size` episodes of each task, and returns one group per task, in order.

        Args:
            actor: Produces the replies. A turn is trained on only if it keeps its reply's `tokens`.
            tasks: The tasks to run. One may appear more than once.
            group_size: The number of episodes for each task.
            seed: The seed from which every random draw is derived.
        """

    def clone(self) -> "EpisodeSource":
        """Returns a source for another thread, as asynchronous rollouts need."""
        return self
