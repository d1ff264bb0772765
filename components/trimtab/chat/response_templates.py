"""Reads the replies of models that mark reasoning and calls with control tokens of their own.

transformers parses such a reply by a response template. It is then rewritten with think tags and
Hermes calls, so that a stored reply can be read without the model's tokenizer.
"""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import parse_response

from trimtab.chat.formats import ToolFormat
from trimtab.chat.markup import reasoning_text, split_reasoning
from trimtab.chat.tool_calls import as_call, write_calls
from trimtab.episodes import Ids, Message

_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
_JOINED = {"repeats": True, "join": "\n"}


@dataclass(frozen=True)
class Channels:
    """Describes a family that reasons in a channel. Each pair of texts goes around one part."""

    response_template: dict[str, Any]
    reasoning: tuple[str, str]
    call_end: str
    """The token at which a reply with calls ends."""
    answer_opening: str = ""
    preamble: tuple[str, str] = ("", "")
    """Surrounds the text that comes before a call."""

    def write(self, text: str, calls: str) -> str:
        """Returns a reply from its text, with any think block, and its calls as written."""
        tagged, answer = split_reasoning(text)
        reasoning, answer = reasoning_text(tagged), answer.strip()
        thought = reasoning.join(self.reasoning) if reasoning else ""
        if not calls:
            return thought + self.answer_opening + answer
        return thought + (answer.join(self.preamble) if answer else "") + calls

    def for_template(self, message: Message) -> Message:
        """Moves the think block of an earlier reply to the field where the template reads it."""
        if message["role"] != "assistant":
            return message
        tagged, answer = split_reasoning(message["content"])
        thoughts = [message.get("reasoning_content"), reasoning_text(tagged)]
        if self.answer_opening and "tool_calls" in message:
            thoughts, answer = [*thoughts, answer.strip()], ""  # The template takes only one.
        reasoning = "\n".join(filter(None, thoughts)) or None
        return message | {"content": answer.strip(), "reasoning_content": reasoning}


_START = r"(?:<\|start\|>assistant)?"
_RECIPIENT = r" ?to=(?:functions\.)?(?P<name>[^\s<]+)"
_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = Channels(
    response_template={
        "start_anchor": "<|start|>assistant",
        "fields": {
            "reasoning_content": {
                "open_pattern": rf"{_START}<\|channel\|>analysis<\|message\|>",
                "close": "<|end|>",
                **_JOINED,
            },
            "content": {
                "open_pattern": rf"{_START}<\|channel\|>(?:final|commentary)<\|message\|>",
                "close": "<|end|>",
                **_JOINED,
            },
            "tool_calls": {
                # The template names the tool before the channel, and the model mostly after it.
                "open_pattern": rf"{_START}(?:{_RECIPIENT}<\|channel\|>\w+|<\|channel\|>\w+"
                rf"{_RECIPIENT}) ?(?:<\|constrain\|>)?\w*<\|message\|>",
                "close": "<|end|>",
                "repeats": True,
                "content": "json",
                "transform": _CALL,
            },
            "unread": _JOINED,
        },
    },
    reasoning=("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    call_end="<|call|>",
    answer_opening="<|channel|>final<|message|>",
    preamble=("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
)
GEMMA_4 = Channels(
    response_template={
        "start_anchor": "<|turn>model\n",
        "fields": {
            "reasoning_content": {"open": "<|channel>thought", "close": "<channel|>", **_JOINED},
            "tool_calls": {
                "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
                "close_pattern": r"(?P<closing><tool_call\|>)",
                "repeats": True,
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
                # Asking for the closing token makes a call without one fail.
                "transform": _CALL | {"closing": "{closing}"},
            },
            "content": _JOINED,
        },
    },
    reasoning=("<|channel>thought\n", "\n<channel|>"),
    call_end="<|tool_response>",
)


def find_channels(chat_template: str) -> Channels | None:
    """Recognizes gpt-oss and Gemma 4 by the source of their chat template."""
    if HARMONY.answer_opening in chat_template:
        return HARMONY
    return GEMMA_4 if "<|tool_call>call:" in chat_template else None


def read_reply(
    ids: Ids,
    response_template: dict[str, Any],
    tokenizer: PreTrainedTokenizerBase,
    prefill: str = "",
) -> str | None:
    """Returns a reply in the form that a `Turn` stores, or None if it is malformed.

    Args:
        ids: The reply, without its stop token.
        response_template: How transformers should parse it.
        tokenizer: The model's tokenizer.
        prefill: The start of the reply, if the prompt holds it.
    """
    try:
        message = parse_response(list(ids), response_template, prefix=prefill, tokenizer=tokenizer)
        calls = [as_call(call.get("function", call)) for call in message.get("tool_calls") or ()]
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None
    if message.get("unread", "").strip():
        return None
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    content = (message.get("content") or "").strip()
    return ToolFormat().write(write_calls(content, calls), reasoning.strip())
