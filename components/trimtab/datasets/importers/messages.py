"""Reads the messages of OpenAI, Anthropic, LangChain and ShareGPT into one form."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from trimtab.chat.image_parts import is_image_part, join_parts, read_image_part, read_inline
from trimtab.chat.tool_calls import as_call, as_error, read_calls
from trimtab.datasets.importers.fields import (
    Fields,
    as_flag,
    as_list,
    as_sources,
    decode_json,
    is_empty,
)
from trimtab.datasets.records import RecordError
from trimtab.episodes import ToolCall
from trimtab.images import Content, Image, content_of, content_text, join_contents

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
    "function_call_output": "tool",
    "reasoning": "reasoning",
}
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_REASONING_PARTS = ("thinking", "reasoning")
_CONTENT_PART = re.compile(r"(\w+_)?(text|image|image_url|audio|video|file|document)")
# Each of these is false or 0 on what is not to be trained on. `masked` means the opposite.
_TRAIN_FLAGS = (
    *("weight", "loss", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "label", "kto_tag"),
)
STOP_FIELDS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
# Providers give these reasons for a reply that met a limit, met a filter, or broke off.
_CUT_OFF = (
    *("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
    *("content_filter", "content_filtered", "guardrail_intervened", "refusal", "safety"),
    *("recitation", "blocklist", "prohibited_content", "spii", "language"),
    *("incomplete", "in_progress", "pause_turn", "abort", "cancelled", "failed", "error"),
    *("timeout", "malformed_function_call", "malformed_tool_use", "malformed_model_output"),
)
_THINK = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_EXACT_THINK = re.compile(r"<think>\n(.+?)\n</think>\n\n(.*)", re.DOTALL)

MARKED, TRUNCATED = "marked_bad", "truncated"
IMAGE_PLACEHOLDER = "<image>"


@dataclass
class LoggedMessage:
    """Holds one message. Its role is `system`, `user`, `assistant` or `tool`."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, ToolCall]] = field(default_factory=list)
    """Each tool call with its id, which may be empty."""
    call_id: str = ""
    """For a tool result, the id of the call that it answers, if the log gives one."""
    tool: str = ""
    """For a tool result, the name of its tool, if the log gives one."""
    untrained: str = ""
    """Why this reply stays out of the loss: `MARKED`, `TRUNCATED`, or empty if it is trained on."""
    parts: list[dict[str, Any]] | None = None
    """The content, if it has pictures. `text` then has a label in the place of each."""
    awaits_image: bool = False
    """Whether a part stands for a picture that the record lists."""

    @property
    def content(self) -> Content:
        return self.parts or self.text

    def set_content(self, content: Content) -> None:
        self.text = content_text(content)
        self.parts = None if isinstance(content, str) else content


def read_messages(given: list[Any], record: Fields) -> list[LoggedMessage]:
    """Reads a list of messages in any layout, and joins the pieces in which a reply was logged."""
    pieces = [piece for each in given for piece in _read_message(_unwrap(each, record))]
    chat: list[LoggedMessage] = []
    for piece, following in zip_longest(pieces, pieces[1:]):
        if chat and _continues(chat[-1], piece, following):
            join_reply(chat[-1], piece)
        else:
            chat.append(piece)
    return chat


def join_reply(reply: LoggedMessage, piece: LoggedMessage, separator: str = "\n") -> None:
    """Appends a piece to a reply, in place."""
    reply.text = separator.join(filter(None, [reply.text, piece.text]))
    reply.reasoning = separator.join(filter(None, [reply.reasoning, piece.reasoning]))
    reply.calls += piece.calls
    reply.untrained = reply.untrained or piece.untrained


def is_marked_bad(fields: Fields) -> bool:
    """Says whether a record or a reply has a mark that keeps it out of training.

    Other values, such as a label that is a category or a weight of 2, are left unread.
    """
    flags = [_take_mark(fields, name) for name in _TRAIN_FLAGS]
    return _take_mark(fields, "masked") or False in flags


def _take_mark(fields: Fields, name: str) -> bool | None:
    value = fields.peek(name)
    is_amount = isinstance(value, int | float) and value > 0 and value != 1
    return None if is_amount or as_flag(value) is None else fields.take_flag(name)


def is_cut_off(fields: Fields, names: Sequence[str] = (*STOP_FIELDS, "status")) -> bool:
    """Says whether a response was stopped before the model ended it, here or in its metadata."""
    nested = ("response_metadata", "generation_info")  # These are LangChain's.
    holders = [fields, *(Fields(fields.take(name) or {}, name, fields) for name in nested)]
    reasons = [str(holder.take(name)).lower() for holder in holders for name in names]
    return any(reason.removeprefix("finishreason.") in _CUT_OFF for reason in reasons)


def refuse_media(fields: Fields, *names: str) -> None:
    """Raises a RecordError if a record or a message has video, audio or one of `names`."""
    for name in ("videos", "audios", *names):
        if not is_empty(given := fields.take(name)) and given != "[]":
            raise RecordError(f"bad_content: it has {name}, which cannot be trained on there")


def read_text(content: Any) -> str:
    """Reads content that may hold nothing but text. Parts are joined as the model server does."""
    if isinstance(content, list):
        parts = [Fields(part).peek("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            return "\n".join(map(str, parts))
    if isinstance(content, list | dict):
        raise RecordError("bad_content: a message holds something other than text")
    return "" if content is None else str(content)


def _read_input(role: str, content: Any, fields: Fields) -> LoggedMessage:
    """Reads a user's message or a tool's result, which may hold pictures."""
    message, parts = LoggedMessage(role), content if isinstance(content, list) else [content]
    budget = fields.image_budget
    listed = [budget.add(read_inline(each)) for each in as_sources(fields.take("images"))]  # Ollama
    if not listed and not any(map(is_image_part, parts)):
        message.text = read_text(content)
        return message
    runs: list[list[str | Image]] = [[]]  # No line break is put around a placeholder.
    for part in parts:
        if not is_image_part(part):
            runs[-1].append(read_text([part]))
        elif any(value is not None for key, value in part.items() if key not in ("type", "index")):
            runs[-1].append(budget.add(read_image_part(part)))
        else:  # TRL's datasets list the picture of such a part under `images`.
            runs.append([])
    message.awaits_image = len(runs) > 1
    message.set_content(
        content_of(*listed, join_contents(IMAGE_PLACEHOLDER, map(join_parts, runs)))
    )
    return message


def _continues(reply: LoggedMessage, piece: LoggedMessage, following: LoggedMessage | None) -> bool:
    """The Responses API and some ShareGPT files give reasoning, text and each call a row."""
    if not reply.role == piece.role == "assistant":
        return False
    if reply.calls and not piece.calls:  # Text after a call may answer a result that the log lacks.
        return following is not None and (following.role == "tool" or bool(following.calls))
    return bool(piece.calls or (reply.reasoning and not reply.text))


def _unwrap(given: Any, record: Fields) -> Fields:
    """Opens a message, also from LangChain's `(role, text)`, `messages_to_dict` and `dumpd`."""
    if isinstance(given, list) and len(given) == 2 and isinstance(given[0], str):
        given = {"role": given[0], "content": given[1]}
    outer = Fields(given)
    inner = outer.peek("kwargs") if outer.peek("lc") else outer.peek("data")
    if isinstance(inner, dict) and outer.peek("type") and outer.peek("content") is None:
        given = inner | {"type": inner.get("type") or outer.peek("type")}
    return Fields(given, "message", record)


def _read_message(fields: Fields) -> Iterator[LoggedMessage]:
    kind = fields.take("type")
    name = str(fields.take("role", "from") or kind).strip().lower().removesuffix("messagechunk")
    if (role := _ROLES.get(name)) is None:
        raise RecordError(f"unknown_role: '{name[:40]}'")
    refuse_media(fields, "audio", *([] if role in ("user", "tool") else ["images"]))
    if role == "tool":
        yield _read_result(fields.take("content", "value", "output"), fields)
    elif role in ("system", "user"):
        yield from _read_prompt(role, _take_content(fields, name), fields)
    else:
        reply = _read_reply(role, fields)
        if (
            reply.reasoning or role != "reasoning"
        ):  # Reasoning may be logged only in encrypted form.
            yield reply


def _take_content(fields: Fields, role: str) -> Any:
    if (content := fields.take("content", "value")) is None:
        raise RecordError(f"bad_content: a message from '{role}' has no content or value")
    return content


def _read_prompt(role: str, content: Any, fields: Fields) -> Iterator[LoggedMessage]:
    """Reads a system or user message. Anthropic puts tool results into the user's."""
    rest = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and Fields(part).peek("type") == "tool_result":
            result = Fields(part, "tool_result", fields)
            result.take("type")
            yield _read_result(result.take("content") or "", result)
        else:
            rest.append(part)
    if rest or not content:
        given = rest if isinstance(content, list) else content
        yield (
            _read_input(role, given, fields)
            if role == "user"
            else LoggedMessage(role, read_text(given))
        )


def _read_result(content: Any, fields: Fields) -> LoggedMessage:
    if content is None:
        raise RecordError("bad_content: a tool result has no content or value")
    # A tool may return any JSON value, which must not be mistaken for a list of content parts.
    has_parts = isinstance(content, list) and any(map(_is_content_part, content))
    is_text = has_parts or isinstance(content, str)
    given = content if is_text else json.dumps(content, ensure_ascii=False)
    result = _read_input("tool", given, fields)
    if fields.take_flag("is_error"):
        result.set_content(as_error(result.content))
    result.call_id = fields.take_id("tool_call_id", "tool_use_id", "call_id")
    result.tool = fields.take_id("name", "tool_name")
    return result


def _is_content_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind = Fields(part).peek("type")
    return bool(_CONTENT_PART.fullmatch(str(kind))) if kind else part.keys() == {"text"}


def _read_reply(role: str, fields: Fields) -> LoggedMessage:
    reply = LoggedMessage("assistant")
    if role == "reasoning":
        reply.reasoning = _take_reasoning(fields)
    elif role == "call" and fields.peek("name") and is_empty(fields.peek("content")):
        reply.calls = [_read_call(fields)]
    elif role == "call":
        _add_call_row(reply, _take_content(fields, "function_call"), fields)
    else:
        _add_assistant_message(reply, fields)
    if is_cut_off(fields):
        reply.untrained = TRUNCATED
    spans = fields.take_list("train_detail", "training_detail")  # Axolotl marks parts of a text.
    if any(map(is_marked_bad, [fields, *map(Fields, spans)])):
        reply.untrained = MARKED
    for name in ("loss", "weight"):  # These have no other meaning, so a mistyped one is refused.
        if isinstance(fields.peek(name), str):
            fields.take_flag(name)
    return reply


def _take_reasoning(fields: Fields) -> str:
    """Reads a reasoning item or part, which holds the text itself or only a summary of it."""
    given = fields.take("thinking", "reasoning", "text", "content", "summary")
    return read_text(given if isinstance(given, list) else [given or ""])


def _add_call_row(reply: LoggedMessage, content: Any, fields: Fields) -> None:
    """Reads ShareGPT's `function_call`: a call or a list of them, after any reasoning."""
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
        reply.text = content
        if _take_calls_from_text(reply):
            return
        if found := _THINK.fullmatch(content):
            reply.reasoning, content = found[1].strip(), found[2]
    listed = as_list(content, "a function call")
    reply.text, reply.calls = "", [_read_call(Fields(each, "tool_call", fields)) for each in listed]


def _add_assistant_message(reply: LoggedMessage, fields: Fields) -> None:
    if fields.take("invalid_tool_calls"):
        raise RecordError("bad_tool_call: LangChain could not parse one of its calls")
    extras = Fields(fields.take("additional_kwargs") or {}, "additional_kwargs", fields)
    content = fields.take("content", "value", "refusal")
    if isinstance(content, list):
        _add_parts(reply, content, fields)
    else:
        reply.text = read_text(content) or read_text(extras.take("refusal"))
    # LangChain repeats the provider's own form of each call, in the content or in these extras.
    repeated = extras.take_list("tool_calls", "function_call")
    if listed := fields.take_list("tool_calls", "function_call") or repeated:
        reply.calls = [_read_call(Fields(each, "tool_call", fields)) for each in listed]
    for source in (fields, extras):
        given = source.take("reasoning_content", "reasoning", "thinking")
        if isinstance(given, dict):
            given = _take_reasoning(Fields(given, "reasoning", source))
        reply.reasoning = reply.reasoning or read_text(given)
    if content is None and not (reply.calls or reply.reasoning):
        raise RecordError("bad_content: a message from 'assistant' has no content or value")
    if not reply.calls:
        _take_calls_from_text(reply)
    if not reply.reasoning and (found := _EXACT_THINK.fullmatch(reply.text)):
        reply.reasoning, reply.text = found.groups()


def _add_parts(reply: LoggedMessage, parts: list[Any], message: Fields) -> None:
    texts = []
    for given in parts:
        part = Fields({"text": given} if isinstance(given, str) else given, "content", message)
        kind = part.take("type")
        if is_marked_bad(part):  # A reply is trained on whole or not at all.
            reply.untrained = MARKED
        if kind in _CALL_PARTS:
            reply.calls.append(_read_call(part))
        elif kind in _REASONING_PARTS:
            join_reply(reply, LoggedMessage("assistant", reasoning=_take_reasoning(part)))
        elif isinstance(text := part.take("text", "refusal"), str):
            texts.append(text)
        elif kind != "redacted_thinking":
            raise RecordError(f"bad_content: a reply holds a part of the type {kind!r:.40}")
    reply.text = read_text(texts)


def _take_calls_from_text(reply: LoggedMessage) -> bool:
    """Turns the `<tool_call>` tags in a reply's text into calls, and says if there were any."""
    found = _THINK.fullmatch(reply.text)
    reasoning, rest = found.groups() if found else ("", reply.text)
    if "<tool_call>" in rest:
        with suppress(ValueError):  # A broken call stays text, and `collect` finds it invalid.
            reply.text, calls = read_calls(rest)
            reply.calls = [("", call) for call in calls]
            reply.reasoning = reply.reasoning or reasoning.strip()
    return bool(reply.calls)


def _read_call(call: Fields) -> tuple[str, ToolCall]:
    call.take("type")
    call_id, nested = call.take_id("call_id", "id"), call.take("function")
    function = Fields(nested, "tool_call", call) if nested else call
    name, arguments = (
        function.take("name"),
        function.take("arguments", "args", "input", "parameters"),
    )
    if arguments is None and (others := function.unread()):
        raise RecordError(
            f"bad_tool_call: a call has no arguments, but {', '.join(sorted(others))}"
        )
    if isinstance(name, str) and not (name.strip() and name.isprintable()):
        raise RecordError(f"bad_tool_call: {name!r:.60} cannot be a tool's name")
    try:
        return call_id, as_call({"name": name, "arguments": decode_json(arguments)})
    except (ValueError, RecordError) as error:
        raise RecordError(f"bad_tool_call: {error}") from None
