"""The reply formats, which ask for actions, parse them from a reply, and write them into one."""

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
    """Holds the actions or tool calls found in a reply."""

    actions: tuple[str, ...]
    well_formed: bool
    calls: tuple[ToolCall, ...] = ()
    content: str = ""
    """The reply without its tool calls."""
    error: str = ""
    """The message that the model gets if its reply holds nothing that can be run."""


class ReplyFormat(Protocol):
    """Converts between replies and actions."""

    @property
    def instruction(self) -> str:
        """The sentence in the system message that asks for this format."""

    def parse(self, reply: str) -> ParsedReply:
        """Parses any text. A malformed reply is marked as such, and never raises."""

    def write(self, action: str, reasoning: str = "") -> str:
        """Returns a well-formed reply that takes this action."""


TAGS = ("<think>", "</think>", "<action>", "</action>")
_TAG = re.compile(f"({'|'.join(TAGS)})", re.IGNORECASE | re.ASCII)
_CJK = re.compile("[\u4e00-\u9fff]")
_FALLBACK_CHARACTERS = 30


@dataclass(frozen=True)
class TagFormat:
    """Uses ARLArena's `<think>…</think><action>…</action>`, optionally with RAGEN's `A || B`."""

    thinking: bool = True
    actions_per_turn: int = 1
    forbid_cjk: bool = False

    @property
    def instruction(self) -> str:
        instruction = f"Reply as {self.write('action', 'reasoning')}."
        if self.actions_per_turn > 1:
            instruction += f" You may give up to {self.actions_per_turn} actions, joined by ||."
        return instruction

    def parse(self, reply: str) -> ParsedReply:
        pieces = _TAG.split(reply)
        texts, tags = pieces[::2], tuple(tag.lower() for tag in pieces[1::2])
        # With the tags in order, every other text lies outside the blocks.
        in_order = tags == (TAGS if self.thinking else TAGS[2:])
        well_formed = in_order and not "".join(texts[::2]).strip()
        blocks = (texts[i + 1] for i in range(len(tags)) if tags[i : i + 2] == TAGS[2:])
        block = next(blocks, reply[-_FALLBACK_CHARACTERS:])
        listed = block.split("||") if self.actions_per_turn > 1 else [block]
        actions = tuple(filter(None, map(str.strip, listed)))[: self.actions_per_turn] or ("",)
        return ParsedReply(actions, well_formed and not (self.forbid_cjk and _CJK.search(reply)))

    def write(self, action: str, reasoning: str = "") -> str:
        thought = f"<think>{reasoning}</think>" if self.thinking else ""
        return f"{thought}<action>{action}</action>"


@dataclass(frozen=True)
class ToolFormat:
    """Uses tool calls in the syntax of the model's chat template, or else plain text."""

    thinking: bool = True
    instruction = ""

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
    """Uses free text that ends with its first Python block, or that has a boxed answer."""

    instruction = ""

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
    """Returns a reply that takes the action or makes the tool call, without reasoning."""
    return write_calls("", [action]) if isinstance(action, ToolCall) else reply_format.write(action)
