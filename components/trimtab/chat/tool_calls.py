"""Parses tool calls in the syntaxes of common chat templates, and writes the Hermes syntax."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from trimtab.episodes import Message, ToolCall

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_MISTRAL = "[TOOL_CALLS]"
_MISTRAL_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", re.DOTALL)
_BARE = re.compile(r'\s*(?:<\|python_tag\|>)?\s*(\{\s*"(?:name|type)".*"parameters".*)', re.DOTALL)


def read_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """Returns the text outside the calls, and the calls. A malformed call raises ValueError."""
    if "tool_call>" in text:
        if not text.count("<tool_call>") == text.count("</tool_call>"):
            raise ValueError("a <tool_call> tag is not closed")
        content, bodies = _TAGGED.sub("", text), _TAGGED.findall(text)
        if "tool_call>" in content:
            raise ValueError("the <tool_call> tags are out of order")
    elif _MISTRAL in text:
        content, *bodies = text.split(_MISTRAL)
    elif bare := _BARE.match(text):
        content, bodies = "", [bare[1]]
    else:
        return text.strip(), ()
    return content.strip(), tuple(call for body in bodies for call in _read_body(body.strip()))


def _read_body(body: str) -> Iterator[ToolCall]:
    if found := _FUNCTION.fullmatch(body):
        yield ToolCall(found[1], {k: _guess_type(v) for k, v in _PARAMETER.findall(found[2])})
    elif found := _MISTRAL_NAMED.fullmatch(body):
        yield as_call({"name": found[1], "arguments": found[2]})
    else:
        parsed = _loads(body)
        yield from map(as_call, parsed if isinstance(parsed, list) and parsed else [parsed])


def _guess_type(value: str) -> Any:
    """This syntax writes lists and objects as JSON. The tool's types convert plain values."""
    with suppress(ValueError):
        return _loads(value) if value.startswith(("[", "{")) else value
    return value


def _loads(text: str) -> Any:
    try:
        parsed = json.loads(text, strict=False)
        # This raises on NaN and on lone surrogates.
        json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return parsed


def as_call(given: Any) -> ToolCall:
    """Builds a call from a dict with a name and arguments. The arguments may be JSON text."""
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = given.get("arguments", given.get("parameters")) or {}
    arguments = _loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments should be an object")
    return ToolCall(given["name"], arguments)


def write_calls(content: str, calls: Sequence[ToolCall]) -> str:
    """Writes a reply in the Hermes syntax, which is how replies from other sources are stored."""
    blocks = (f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return "\n".join(filter(None, [content, *blocks]))


def calls_message(content: str, calls: Sequence[ToolCall], position: int) -> Message:
    """Builds the assistant message at a `position` in the chat, with an id for each call."""
    # Some templates require ids of exactly nine characters.
    listed = [
        {
            "id": f"c{position:04d}{index:04d}",
            "type": "function",
            "function": {"name": call.name, "arguments": dict(call.arguments)},
        }
        for index, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if listed else {})


def from_openai_message(message: Message) -> Message:
    """OpenAI's API has a call's arguments as JSON text, and chat templates as an object."""
    calls = [
        call | {"function": vars(as_call(call["function"]))}
        for call in message.get("tool_calls") or ()
    ]
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return (
        plain | {"content": message.get("content") or ""} | ({"tool_calls": calls} if calls else {})
    )


def result_message(call: dict[str, Any], result: str) -> Message:
    """Builds the tool message that answers one entry of a message's `tool_calls`."""
    name = call["function"]["name"]
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}
