"""Reply formats: how actions are asked for, read out of a reply, and written into one."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from trimtab.chat.markup import BOX, first_code_block, split_reasoning
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import read_calls, write_calls
from trimtab.episodes import ToolCall


@dataclass(frozen=True)
class ParsedReply:
    actions: tuple[str, ...]
    well_formed: bool
    calls: tuple[ToolCall, ...] = ()
    content: str = ""
    """The reply without its calls."""
    error: str = ""
    """What to tell the model if nothing in its reply can be played."""


class ReplyFormat(Protocol):
    @property
    def request(self) -> str:
        """The sentence that asks for this format."""

    def parse(self, reply: str) -> ParsedReply: ...

    def write(self, action: str, reasoning: str = "") -> str:
        """The well-formed reply that takes this action."""


TAGS = ("<think>", "</think>", "<action>", "</action>")
_TAG = re.compile(f"({'|'.join(TAGS)})", re.IGNORECASE | re.ASCII)
_CJK = re.compile("[\u4e00-\u9fff]")
_FALLBACK_CHARACTERS = 30


@dataclass(frozen=True)
class TagFormat:
    """`<think>…</think><action>…</action>`, as in ARLArena, or with `A || B` as in RAGEN."""

    thinking: bool = True
    actions_per_turn: int = 1
    forbid_cjk: bool = False

    @property
    def request(self) -> str:
        request = f"Reply as {self.write('action', 'reasoning')}."
        if self.actions_per_turn > 1:
            request += f" You may give up to {self.actions_per_turn} actions, joined by ||."
        return request

    def parse(self, reply: str) -> ParsedReply:
        pieces = _TAG.split(reply)
        texts, tags = pieces[::2], tuple(tag.lower() for tag in pieces[1::2])
        # With the tags in order, every other text lies outside the blocks.
        in_order = tags == (TAGS if self.thinking else TAGS[2:])
        well_formed = in_order and not "".join(texts[::2]).strip()
        blocks = (texts[at + 1] for at in range(len(tags)) if tags[at : at + 2] == TAGS[2:])
        block = next(blocks, reply[-_FALLBACK_CHARACTERS:])
        listed = block.split("||") if self.actions_per_turn > 1 else [block]
        actions = tuple(filter(None, map(str.strip, listed)))[: self.actions_per_turn] or ("",)
        return ParsedReply(actions, well_formed and not (self.forbid_cjk and _CJK.search(reply)))

    def write(self, action: str, reasoning: str = "") -> str:
        thought = f"<think>{reasoning}</think>" if self.thinking else ""
        return f"{thought}<action>{action}</action>"


@dataclass(frozen=True)
class ToolFormat:
    """The model's own: calls as its chat template taught it, or else a plain reply."""

    thinking: bool = True
    request = ""

    def parse(self, reply: str) -> ParsedReply:
        reasoning, rest = split_reasoning(reply)
        try:
            content, calls = read_calls(rest)
        except ValueError as error:
            return ParsedReply((), False, error=f"Your tool call could not be read: {error}.")
        if not content and not calls:
            return ParsedReply((), False, error="Your reply was empty.")
        thought = reasoning.removesuffix("</think>").replace("<think>", "", 1).strip()
        return ParsedReply(
            () if calls else (content,), self.thinking or not thought, calls, reasoning + content
        )

    def write(self, action: str, reasoning: str = "") -> str:
        return (
            f"<think>\n{reasoning}\n</think>\n\n{action}" if reasoning and self.thinking else action
        )


@dataclass(frozen=True)
class CodeFormat:
    """Free text that ends with its first Python block, or that has an answer in a box."""

    request = ""

    def parse(self, reply: str) -> ParsedReply:
        return ParsedReply((self.write(reply),), bool(first_code_block(reply)) or BOX in reply)

    def write(self, action: str, reasoning: str = "") -> str:
        block = first_code_block(action)
        return "\n".join(filter(None, [reasoning, action[: block[1]] if block else action]))


FORMATS: dict[str, Callable[[PromptSettings], ReplyFormat]] = {
    "tags": lambda prompt: TagFormat(prompt.thinking, prompt.actions_per_turn, prompt.forbid_cjk),
    "tools": lambda prompt: ToolFormat(prompt.thinking),
    "code": lambda _: CodeFormat(),
}


def write_action(reply_format: ReplyFormat, action: str | ToolCall) -> str:
    return write_calls("", [action]) if isinstance(action, ToolCall) else reply_format.write(action)
