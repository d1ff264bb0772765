"""Reply formats: how actions are asked for, read out of a reply, and written into one."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from trimtab.policy.settings import PromptSettings


@dataclass(frozen=True)
class Parsed:
    actions: tuple[str, ...]
    well_formed: bool


class ReplyFormat(Protocol):
    @property
    def request(self) -> str:
        """The sentence that asks for this format."""

    def parse(self, reply: str) -> Parsed: ...

    def write(self, action: str, reasoning: str = "") -> str:
        """The well-formed reply that takes this action."""


TAGS = ("<think>", "</think>", "<action>", "</action>")
_TAG = re.compile(f"({'|'.join(TAGS)})", re.IGNORECASE | re.ASCII)
_FALLBACK_CHARACTERS = 30


@dataclass(frozen=True)
class TagFormat:
    """`<think>…</think><action>…</action>`, as in ARLArena."""

    thinking: bool = True

    @property
    def request(self) -> str:
        return f"Reply as {self.write('action', 'reasoning')}."

    def parse(self, reply: str) -> Parsed:
        pieces = _TAG.split(reply)
        texts, tags = pieces[::2], tuple(tag.lower() for tag in pieces[1::2])
        # With the tags in order, every other text lies outside the blocks.
        in_order = tags == (TAGS if self.thinking else TAGS[2:])
        well_formed = in_order and not "".join(texts[::2]).strip()
        blocks = (texts[at + 1] for at in range(len(tags)) if tags[at : at + 2] == TAGS[2:])
        action = next(blocks, reply[-_FALLBACK_CHARACTERS:])
        return Parsed((action.strip().lower(),), well_formed)

    def write(self, action: str, reasoning: str = "") -> str:
        thought = f"<think>{reasoning}</think>" if self.thinking else ""
        return f"{thought}<action>{action}</action>"


FORMATS: dict[str, Callable[[PromptSettings], ReplyFormat]] = {
    "tags": lambda settings: TagFormat(settings.thinking),
}
