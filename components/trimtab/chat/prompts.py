"""The one place where prompts are built, for collection, RL, evaluation and play alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.chat.formats import FORMATS
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import calls_message, result_message
from trimtab.episodes import Message, Turn


@dataclass(frozen=True)
class PromptObservation:
    """What there is to show before a turn."""

    text: str
    actions: tuple[str, ...] | None = None
    goal: str | None = None
    results: tuple[str, ...] = ()
    """One for each call of the last turn. They are shown in place of the text."""


class PromptBuilder:
    """Puts what is constant first, so that turns share the longest possible prefix."""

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
        default = "\n".join(filter(None, [self.rules, self.format.request]))
        self.system = default if settings.system is None else settings.system

    def messages(self, past: Sequence[Turn], observation: PromptObservation) -> tuple[Message, ...]:
        now = "\n".join([observation.text, *_list_actions(observation.actions)])
        history, limit = self.settings.history, self.settings.max_history_characters
        if past and history == "all":
            return (*past[-1].messages, *self._follow_up(past[-1], now, observation.results))
        goal = [observation.goal] if observation.goal else []
        content = "\n\n".join([*goal, now])
        if past and isinstance(history, int) and history:
            recalled = "\n\n".join(
                [*goal, *_recall(past, history), f"Step {len(past) + 1}:\n{now}"]
            )
            content = content if limit and len(self.system + recalled) > limit else recalled
        return _message("system", self.system), _message("user", content)

    def _follow_up(self, last: Turn, now: str, results: tuple[str, ...]) -> list[Message]:
        if not results:
            return [_message("assistant", last.reply), _message("user", now)]
        parsed = self.format.parse(last.reply)
        asked = calls_message(parsed.content, parsed.calls, len(last.messages))
        return [asked, *map(result_message, asked["tool_calls"], results)]


def _recall(past: Sequence[Turn], steps: int) -> list[str]:
    """Earlier observations and actions. Earlier reasoning is never shown again."""
    return [
        f"Step {number}:\n{turn.observation}\nYou chose: {', '.join(turn.actions)}"
        for number, turn in list(enumerate(past, start=1))[-steps:]
    ]


def _list_actions(actions: Sequence[str] | None) -> list[str]:
    return [f"Actions: {', '.join(actions)}."] if actions else []


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}
