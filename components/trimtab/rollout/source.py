"""The two interfaces of a rollout: `Actor` writes replies, and `EpisodeSource` makes episodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trimtab.episodes import Group, Message, StopReason, Task, Tokens, ToolCall
from trimtab.errors import EpisodeError


@dataclass(frozen=True)
class ActorRequest:
    """An episode's request for its next reply."""

    messages: tuple[Message, ...]
    """The prompt, before any chat template."""
    tools: tuple[dict[str, Any], ...]
    """The schemas of the tools that the model may call."""
    admissible: tuple[str, ...] | None
    """The actions that the environment accepts now, if it lists them."""
    seed: int
    """The seed for sampling this reply."""
    expert_action: str | ToolCall | None = None
    """The expert's action. It is set only for an actor whose `follows_expert` is true."""
    group: int = 0
    """An id that the episodes of one group share, so that they can share a prefix cache."""


@dataclass(frozen=True)
class Reply:
    """An actor's reply. Only a reply with `tokens` can be trained on by RL."""

    text: str
    stop_reason: StopReason = StopReason.END_OF_REPLY
    tokens: Tokens | None = None
    policy_version: int | None = None


Response = Reply | StopReason | EpisodeError
"""A reply, or the reason why the episode must end without one."""


class Actor(ABC):
    """Writes the replies in an episode. It may be the policy, an expert, an endpoint or a user."""

    @property
    def concurrency(self) -> int | None:
        """How many threads may call it at once, with one request each. None asks for batches."""
        return None

    @property
    def follows_expert(self) -> bool:
        """Whether each request must carry the environment's `expert_action`."""
        return False

    @abstractmethod
    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        """Returns one response for each request, in order."""


@dataclass(frozen=True)
class FunctionActor(Actor):
    """Makes an actor of a function from requests to responses."""

    function: Callable[[Sequence[ActorRequest]], Sequence[Response]]
    concurrency: int | None = None
    follows_expert: bool = False

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        return self.function(requests)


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
