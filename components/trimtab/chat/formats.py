"""The reply formats, which ask for actions, parse them from a reply, and write them into one."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from trimtab.chat.arguments import Tools, check_call
from trimtab.chat.markup import BOX, first_code_block, reasoning_text, split_reasoning
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import read_calls, write_calls
from trimtab.episodes import StopReason, ToolCall


@dataclass(frozen=True)
class ParsedReply:
    """Holds the actions or tool calls found in a reply."""

    actions: tuple[str, ...]
    invalid_reason: str = ""
    """Why the reply is not well formed, in the form of `Turn.invalid_reason`."""
    calls: tuple[ToolCall, ...] = ()
    """The calls that could be read, including any that do not fit a tool."""
    content: str = ""
    """The reply without its tool calls."""
    error: str = ""
    """What to tell the model if its reply is empty, or a call is broken or fits no tool."""
    call_errors: tuple[str, ...] = ()
    """For each call, why it fits no tool, or an empty string."""

    @property
    def well_formed(self) -> bool:
        return not self.invalid_reason


class ReplyFormat(Protocol):
    """Converts between replies and actions."""

    @property
    def instruction(self) -> str:
        """The sentence in the system message that asks for this format."""

    def parse(self, reply: str, tools: Tools = ()) -> ParsedReply:
        """Parses any text. A malformed reply is marked as such, and never raises.

        Args:
            reply: The text, as a `Turn` stores it.
            tools: The schemas by which calls are converted and checked. Without any, they are not.
        """

    def write(self, action: str, reasoning: str = "") -> str:
        """Returns a well-formed reply that takes this action."""


TAGS = ("<think>", "</think>", "<action>", "</action>")
_TAG = re.compile(f"({'|'.join(TAGS)})", re.IGNORECASE | re.ASCII)
_CJK = re.compile("[\u4e00-\u9fff]")
_FALLBACK_CHARACTERS = 30
_CALL_START = re.compile(r'<tool_call>|\[TOOL_CALLS\]|\{\s*"name"\s*:')
# What remains of a broken call, in any of the syntaxes that are read.
_STRAY_CALL = re.compile(
    r"<function=[\w.-]+>|</parameter>|<arg_key>|\[ARGS\]|<tool_response>"
    r"|<\|tool_call>|<tool_call\|>|<\|channel\|?>|<channel\|>|<\|message\|>|<\|start\|>"
)
_UNTAGGED_CALL = re.compile(r'\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:')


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

    def parse(self, reply: str, tools: Tools = ()) -> ParsedReply:
        pieces = _TAG.split(reply)
        texts, tags = pieces[::2], tuple(tag.lower() for tag in pieces[1::2])
        blocks = (texts[i + 1] for i in range(len(tags)) if tags[i : i + 2] == TAGS[2:])
        block = next(blocks, reply[-_FALLBACK_CHARACTERS:])
        listed = block.split("||") if self.actions_per_turn > 1 else [block]
        actions = tuple(filter(None, map(str.strip, listed)))[: self.actions_per_turn] or ("",)
        if tags != (expected := TAGS if self.thinking else TAGS[2:]):
            found = "".join(tags[:8]) or "none"
            reason = f"The tags are wrong: expected {''.join(expected)}, found {found}."
            return ParsedReply(actions, reason)
        if "".join(texts[::2]).strip():  # With the tags in order, these lie outside the blocks.
            return ParsedReply(actions, "The reply has text outside its tags.")
        if self.forbid_cjk and _CJK.search(reply):
            return ParsedReply(actions, "The reply has Chinese characters (prompt.forbid_cjk).")
        return ParsedReply(actions)

    def write(self, action: str, reasoning: str = "") -> str:
        thought = f"<think>{reasoning}</think>" if self.thinking else ""
        return f"{thought}<action>{action}</action>"


@dataclass(frozen=True)
class ToolFormat:
    """Uses tool calls in the syntax of the model's chat template, or else plain text."""

    thinking: bool = True
    instruction = ""

    def parse(self, reply: str, tools: Tools = ()) -> ParsedReply:
        reasoning, rest = split_tool_reply(reply)
        try:
            content, calls = read_calls(rest, tools)
            _refuse_stray_calls(content, tools)
        except ValueError as error:
            reason = f"The tool call could not be read: {error}."
            return ParsedReply((), reason, error=f"Your tool call could not be read: {error}.")
        if not content and not calls:
            reason = "The reply has only reasoning." if reasoning else "The reply is empty."
            return ParsedReply((), reason, error="Your reply was empty.")
        call_errors = tuple(check_call(call, tools) if tools else "" for call in calls)
        reason = errors = " ".join(filter(None, call_errors))
        if not errors and not self.thinking and reasoning_text(reasoning):
            reason = "The reply has reasoning, but prompt.thinking is off."
        actions = () if calls else (content,)
        gap = rest.removesuffix(rest.lstrip()) if reasoning and content else ""
        return ParsedReply(actions, reason, calls, reasoning + gap + content, errors, call_errors)

    def write(self, action: str, reasoning: str = "") -> str:
        return (
            f"<think>\n{reasoning}\n</think>\n\n{action}" if reasoning and self.thinking else action
        )


def split_tool_reply(reply: str) -> tuple[str, str]:
    """Works like `split_reasoning`, but ignores a closing tag in the argument of a call."""
    start = reply.find("</think>") if reply.lstrip().startswith("<think>") else 0
    call = _CALL_START.search(reply, start) if start >= 0 else None
    end = call.start() if call else len(reply)
    reasoning, rest = split_reasoning(reply[:end])
    return reasoning, rest + reply[end:]


def _refuse_stray_calls(content: str, tools: Tools) -> None:
    """Raises a ValueError if text that would go to the user is a failed attempt at a call."""
    names = {tool.get("function", tool).get("name") for tool in tools}
    if tools and (stray := _STRAY_CALL.search(content)):
        raise ValueError(f"{stray[0].strip()} is not part of a complete call")
    if any(name in names for name in _UNTAGGED_CALL.findall(content)):
        raise ValueError("its JSON is not marked as a call")


@dataclass(frozen=True)
class CodeFormat:
    """Uses free text that ends with its first Python block, or that has a boxed answer."""

    instruction = ""

    def parse(self, reply: str, tools: Tools = ()) -> ParsedReply:
        if first_code_block(reply) or BOX in reply:
            return ParsedReply((self.write(reply),))
        return ParsedReply((reply,), "The reply has neither a Python block nor a boxed answer.")

    def write(self, action: str, reasoning: str = "") -> str:
        block = first_code_block(action)
        return "\n".join(filter(None, [reasoning, action[: block[1]] if block else action]))


FORMATS: dict[str, Callable[[PromptSettings], ReplyFormat]] = {
    "tags": lambda prompt: TagFormat(prompt.thinking, prompt.actions_per_turn, prompt.forbid_cjk),
    "tools": lambda prompt: ToolFormat(prompt.thinking),
    "code": lambda _: CodeFormat(),
}


def why_invalid(reply_format: ReplyFormat, parsed: ParsedReply, stop_reason: StopReason) -> str:
    """Returns why a reply is not well formed, given how it ended, or an empty string if it is."""
    # Plain text has no closing tag, so only its end token shows that it is complete.
    needs_end = isinstance(reply_format, ToolFormat)
    if stop_reason is StopReason.REPLY_LIMIT and (needs_end or not parsed.well_formed):
        return "The reply was cut at rollout.max_reply_tokens."
    return parsed.invalid_reason


def write_action(reply_format: ReplyFormat, action: str | ToolCall) -> str:
    """Returns a reply that takes the action or makes the tool call, without reasoning."""
    return write_calls("", [action]) if isinstance(action, ToolCall) else reply_format.write(action)
