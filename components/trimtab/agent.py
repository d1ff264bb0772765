"""Loads a trained model and runs it for inference."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

from trimtab.callbacks import NO_CALLBACK
from trimtab.chat.image_parts import is_image_part, join_parts, read_image_part
from trimtab.chat.tool_calls import from_openai_message
from trimtab.datasets.tasks import load_tasks
from trimtab.envs.agent import AgentSettings
from trimtab.envs.contract import Observation
from trimtab.envs.registry import EnvFactory
from trimtab.episodes import Episode, Message, Task
from trimtab.errors import DataError, ImageError, TrimtabError
from trimtab.harness.runner import AgentFactory
from trimtab.harness.server import Harness
from trimtab.harness.source import AgentRollouts
from trimtab.images import ImageBudget, image_part
from trimtab.models.card import ModelCard
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings
from trimtab.registry.sources import locate_trained
from trimtab.rollout.actors import local_actor
from trimtab.rollout.groups import GroupRollouts
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.settings import RolloutSettings, WorkerSettings
from trimtab.rollout.source import ActorRequest, Reply
from trimtab.settings import load_settings
from trimtab.utils.settings import Endpoint
from trimtab.workspace import Workspace


def _workspace_endpoints() -> dict[str, Endpoint]:
    """Returns the current workspace's endpoints, since a model does not store any."""
    params = Workspace(Path.cwd()).params
    with suppress(TrimtabError):  # It may be another program's params.yaml, or absent.
        return load_settings(params).endpoints
    return {}


def _with_pictures(messages: list[Message], images: Sequence[Any]) -> tuple[Message, ...]:
    """Reads the pictures in the messages, and adds `images` to the last one."""
    budget, added = ImageBudget(), list(map(image_part, Observation("", images=images).images))
    read = []
    for number, message in enumerate(messages, start=1):
        content = message["content"]
        parts = list(content) if isinstance(content, list) else [{"text": content}]
        parts += added if number == len(messages) else []
        if not any(map(is_image_part, parts)):
            read.append(message)
            continue
        if message["role"] not in ("user", "tool"):
            raise ImageError("only a user's message or a tool's result can hold a picture")
        pieces = (budget.add(read_image_part(p)) if is_image_part(p) else _text(p) for p in parts)
        read.append(message | {"content": join_parts(pieces)})
    return tuple(read)


def _text(part: Any) -> str:
    if not (isinstance(part, dict) and isinstance(text := part.get("text"), str)):
        raise DataError(f"A message can hold only text and pictures, and one holds {part!r:.80}.")
    return text


class Agent:
    """Runs a trained model with the environment and prompt format that it was trained with."""

    def __init__(self, folder: Path) -> None:
        self._card = ModelCard.read(folder)
        self._policy = Policy.load(folder, self._card.prompt, ComputeSettings())
        self._parts: dict[str, _Part] = {}

    @classmethod
    def load(cls, source: str | PathLike[str]) -> Self:
        """Loads a trained model.

        Args:
            source: A model folder that Trimtab wrote, `models:/NAME/VERSION` or
                `models:/NAME@ALIAS`. The registry is the one at MLFLOW_TRACKING_URI, or else the
                current workspace's.

        Returns:
            An agent that holds the model.
        """
        return cls(locate_trained(str(source), Workspace(Path.cwd()).state))

    def play(
        self,
        task: Task | None = None,
        *,
        seed: int = 0,
        temperature: float = 0.0,
        part: str | None = None,
    ) -> Episode:
        """Runs one episode in the environment that the model was trained in.

        Args:
            task: The task to attempt. The default is the environment's first task.
            seed: The seed for the environment and for sampling.
            temperature: The sampling temperature. 0 is greedy decoding.
            part: The environment to play, if the model was trained on a mixture.

        Returns:
            The episode, with its turns, rewards and success.
        """
        own = self._part(part or (task.part if task else None))
        task = task.alone if task else next(iter(load_tasks(own.make_env())))
        actor = local_actor(own.policy, own.limits, temperature)
        return own.rollouts.rollout_one(actor, task, seed)

    def reply(
        self,
        chat: str | Sequence[Message],
        *,
        images: Sequence[Any] = (),
        seed: int = 0,
        temperature: float = 0.0,
        part: str | None = None,
    ) -> str:
        """Generates one reply, without an environment.

        The prompt has the tools that the model was trained with. It also has the system message
        of training, unless `chat` starts with its own.

        Args:
            chat: An observation's text, or a list of messages in OpenAI's format. They may hold
                pictures inline.
            images: Pictures to put at the end of the last message, as `Observation` takes them.
            seed: The seed for sampling.
            temperature: The sampling temperature. 0 is greedy decoding.
            part: Whose prompt format to use, if the model was trained on a mixture.

        Returns:
            The text of the reply, including any reasoning, tags and tool calls.

        Raises:
            DataError: The chat is malformed, has a picture that cannot be read, or is longer than
                `rollout.max_prompt_tokens`.
        """
        own = self._part(part)
        if not isinstance(chat, Iterable):
            raise DataError(
                f"A chat should be text or a list of messages, and this is {chat!r:.80}. "
                "Pass pictures as `images`."
            )
        messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else list(chat)
        if not messages or not all(isinstance(each, dict) and "role" in each for each in messages):
            raise DataError("A chat should be a list of messages, each with a role and content.")
        if messages[0]["role"] not in ("system", "developer") and own.card.system:
            messages.insert(0, {"role": "system", "content": own.card.system})
        try:
            prompt = _with_pictures(list(map(from_openai_message, messages)), images)
        except ImageError as error:
            raise DataError(f"The chat cannot be read: {error}.") from error
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"The chat has a tool call that cannot be read: {error}.") from error
        actor = local_actor(own.policy, own.limits, temperature)
        (reply,) = actor([ActorRequest(prompt, own.card.tools, None, seed)])
        if isinstance(reply, Exception):
            raise reply
        if not isinstance(reply, Reply):
            raise DataError(f"The chat is longer than {own.limits.max_prompt_tokens} tokens.")
        return reply.text

    def _part(self, name: str | None) -> "_Part":
        if (name := name or "") not in self._parts:
            card, policy = self._card.for_part(name, "part="), self._policy
            if self._card.parts:
                chat_tokenizer = policy.chat_tokenizer.for_prompt(card.prompt)
                policy = replace(policy, chat_tokenizer=chat_tokenizer, prompt=card.prompt)
            self._parts[name] = _Part(card, policy, RolloutSettings(**card.settings["rollout"]))
        return self._parts[name]


@dataclass(frozen=True)
class _Part:
    """Holds the model as it was trained in one environment."""

    card: ModelCard
    policy: Policy
    limits: RolloutSettings

    @cached_property
    def make_env(self) -> EnvFactory:
        return EnvFactory(self.card.settings["env"], _workspace_endpoints())

    @cached_property
    def rollouts(self) -> GroupRollouts:
        prompt, limits = self.card.prompt, self.limits
        if not isinstance(env := self.make_env().settings, AgentSettings):
            return Rollouts(self.make_env, prompt, limits)
        factory, endpoints = AgentFactory(env, {}), self.make_env.endpoints
        harness = Harness(factory, WorkerSettings(), endpoints, NO_CALLBACK)
        return AgentRollouts(harness, prompt, limits)
