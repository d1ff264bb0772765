"""Builds the prompts for collection, RL, evaluation and `trimtab play`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.chat.formats import FORMATS
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import calls_message, result_message
from trimtab.episodes import Message, Turn
from trimtab.images import Content, Image, content_text, join_contents, with_images


@dataclass(frozen=True)
class PromptObservation:
    """Holds what the next prompt shows of the environment."""

    text: str
    actions: tuple[str, ...] | None = None
    goal: str | None = None
    results: tuple[Content, ...] = ()
    """The results of the last turn's tool calls. If there are any, they replace the text."""
    images: tuple[Image, ...] = ()


class PromptBuilder:
    """Builds each turn's messages. Constant text comes first, so that turns share a long prefix.

    Args:
        settings: The `prompt` section.
        instructions: The environment's rules.
        actions: The admissible actions, if they never change.
        tools: The schemas of the environment's tools.
    """

    def __init__(
        self,
        settings: PromptSettings,
        instructions: str,
        actions: Sequence[str] | None,
        tools: tuple[dict[str, Any], ...] = (),
    ) -> None:
        self.settings = settings
        self.tools = tools
        self.format = FORMATS[settings.format](settings)
        self.rules = "\n".join([instructions, *_list_actions(actions)])
        default = "\n".join(filter(None, [self.rules, self.format.instruction]))
        self.system = default if settings.system is None else settings.system

    def messages(self, past: Sequence[Turn], observation: PromptObservation) -> tuple[Message, ...]:
        """Returns the prompt for the turn that follows `past`."""
        shown = with_images(observation.text, observation.images)
        current = join_contents("\n", [shown, *_list_actions(observation.actions)])
        history, limit = self.settings.history, self.settings.max_history_characters
        if past and history == "all":
            last = past[-1]
            return (*last.messages, *self._next_messages(last, current, observation.results))
        goal = [observation.goal] if observation.goal else []
        content = join_contents("\n\n", [*goal, current])
        if past and isinstance(history, int) and history:
            step = join_contents("\n", [f"Step {len(past) + 1}:", current])
            with_history = join_contents("\n\n", [*goal, *_format_history(past, history), step])
            if not limit or len(self.system + content_text(with_history, "")) <= limit:
                content = with_history
        return _message("system", self.system), _message("user", content)

    def _next_messages(
        self, last: Turn, current: Content, results: tuple[Content, ...]
    ) -> list[Message]:
        if not results:
            return [_message("assistant", last.reply), _message("user", current)]
        parsed = self.format.parse(last.reply, self.tools)
        assistant = calls_message(parsed.content, parsed.calls, len(last.messages))
        return [assistant, *map(result_message, assistant["tool_calls"], results)]


def _format_history(past: Sequence[Turn], steps: int) -> list[Content]:
    """Formats the last `steps` observations and actions. Their reasoning is left out."""
    return [
        join_contents(
            "\n",
            [
                f"Step {number}:",
                with_images(turn.observation, turn.images),
                f"You chose: {', '.join(turn.actions)}",
            ],
        )
        for number, turn in list(enumerate(past, start=1))[-steps:]
    ]


def _list_actions(actions: Sequence[str] | None) -> list[str]:
    return [f"Actions: {', '.join(actions)}."] if actions else []


def _message(role: str, content: Content) -> Message:
    return {"role": role, "content": content}
