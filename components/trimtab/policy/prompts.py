"""The one place where prompts are built, for collection, RL, evaluation and play alike."""

from collections.abc import Sequence

from trimtab.episodes import Message, Turn
from trimtab.policy.formats import FORMATS
from trimtab.policy.settings import PromptSettings


class PromptBuilder:
    """Puts what is constant first, so that turns share the longest possible prefix."""

    def __init__(
        self, settings: PromptSettings, instructions: str, actions: Sequence[str] | None
    ) -> None:
        self.settings = settings
        self.format = FORMATS[settings.format](settings)
        self.rules = "\n".join([instructions, *_list_actions(actions)])
        default = f"{self.rules}\n{self.format.request}"
        self.system = default if settings.system is None else settings.system

    def messages(
        self, past: Sequence[Turn], observation: str, actions: Sequence[str] | None
    ) -> tuple[Message, ...]:
        now = "\n".join([observation, *_list_actions(actions)])
        history = self.settings.history
        if past and history == "all":
            last = past[-1]
            return (*last.messages, _message("assistant", last.reply), _message("user", now))
        if past and isinstance(history, int) and history:
            now = "\n\n".join([*_recall(past, history), f"Step {len(past) + 1}:\n{now}"])
        return _message("system", self.system), _message("user", now)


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
