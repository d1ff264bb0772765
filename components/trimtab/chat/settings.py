"""The settings for prompts and reply formats."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from trimtab.utils.settings import Section


class PromptSettings(Section):
    format: Literal["tags", "tools", "code"] = "tags"
    """How a reply carries its action. The environment sets the default."""
    thinking: bool = True
    """Ask for a `<think>` block before the action. With `tools`, this sets `enable_thinking`."""
    history: NonNegativeInt | Literal["all"] = 2
    """How many earlier observations and actions to show. `all` is one growing chat, which
    `tools` and `code` always have."""
    system: str | None = None
    """Replaces the system message, which otherwise gives the rules and the reply format."""
    actions_per_turn: PositiveInt = 1
    """How many actions, joined by two bars, one action block may hold. Further ones are dropped."""
    max_history_characters: PositiveInt | None = None
    """Leave the earlier steps out of a prompt that would be longer than this."""
    forbid_cjk: bool = False
    """Count a reply with Chinese characters as malformed, as ARLArena does."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_full_history(cls, given: Any) -> Any:
        is_chat = isinstance(given, dict) and given.get("format", "tags") != "tags"
        return {"history": "all"} | given if is_chat else given

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.format != "tags" and self.history != "all":
            raise ValueError(f"the {self.format} format needs 'history: all'")
        if self.format != "tags" and (self.actions_per_turn > 1 or self.forbid_cjk):
            raise ValueError("'actions_per_turn' and 'forbid_cjk' are for the tags format")
        if self.max_history_characters and self.history in (0, "all"):
            raise ValueError("'max_history_characters' needs a 'history' of one or more steps")
        return self
