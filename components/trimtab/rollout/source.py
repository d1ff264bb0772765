"""The two interfaces of a rollout: `Actor` writes replies, and `EpisodeSource` makes episodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Protocol

from trimtab.episodes import Group, Message, StopReason, Task, Tokens, ToolCall
from trimtab.errors import EpisodeError
from trimtab.images import content_text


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
    max_tokens: int | None = None
    """A limit on the reply, which applies if it is below the actor's own."""
    stop: tuple[str, ...] = ()
    """Strings that end the reply. Its text leaves them out, and its token ids keep them."""
    must_call: bool = False
    """Whether the reply must be a tool call, to `required_tool` if that is set."""
    required_tool: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """A `temperature` and other parameters that replace the actor's. Training never sets them."""
    part: str = ""
    """The part of a mixture that the episode belongs to."""

    @property
    def new_messages(self) -> list[Message]:
        """The user and tool messages with which the prompt ends."""
        last = takewhile(lambda message: message["role"] in ("user", "tool"), self.messages[::-1])
        return list(last)[::-1]

    @property
    def new_inputs(self) -> list[str]:
        """The texts of `new_messages`, without their pictures."""
        return [content_text(message["content"], "") for message in self.new_messages]


@dataclass(frozen=True)
class Reply:
    """An actor's reply. Only a reply with `tokens` can be trained on by RL."""

    text: str
    stop_reason: StopReason = StopReason.END_OF_REPLY
    tokens: Tokens | None = None
    policy_version: int | None = None
    stop_text: str | None = None
    """The string of the request's `stop` that ended the reply, if one did."""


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

    def count_tokens(self, request: ActorRequest) -> int | None:
        """Returns the prompt's length, or None without a tokenizer. Any thread may call it."""
        return None

    @abstractmethod
    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        """Returns one response for each request, in order."""


@dataclass(frozen=True)
class ActorWrapper(Actor):
    """The base class of actors that add something around another one's calls."""

    actor: Actor

    @property
    def concurrency(self) -> int | None:
        return self.actor.concurrency

    @property
    def follows_expert(self) -> bool:
        return self.actor.follows_expert

    def count_tokens(self, request: ActorRequest) -> int | None:
        return self.actor.count_tokens(request)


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
