"""Parses tool calls in the syntaxes of common chat templates, and writes the Hermes syntax."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from trimtab.chat.arguments import Tools, Unquoted, convert_call, load_json
from trimtab.episodes import Message, ToolCall
from trimtab.images import Content, content_of, content_text

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_MISTRAL = "[TOOL_CALLS]"
_CALL_OPENING = re.compile(f"{_OPEN}|{re.escape(_MISTRAL)}")
_BARE = re.compile(r'\s*(?:<\|python_tag\|>)?\s*(\{\s*"(?:name|type)".*"parameters".*)', re.DOTALL)
_MISTRAL_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", re.DOTALL)
# In these two syntaxes, Qwen's XML and GLM's, a name is followed by arguments without quotes.
_XML_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.DOTALL
)
_GLM_FUNCTION = re.compile(r"([\w.-]+)\s*(<arg_key>.*|)", re.DOTALL)
_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>", re.DOTALL
)
# A closing tag inside a JSON string is part of an argument.
_JSON_BODY = re.compile(rf'\s*[\[{{](?:[^"<]++|"(?:[^"\\]++|\\.)*+")*+(?={_CLOSE})', re.DOTALL)


def read_calls(text: str, tools: Tools = ()) -> tuple[str, tuple[ToolCall, ...]]:
    """Returns the text outside the calls, and the calls. A malformed call raises ValueError.

    Args:
        text: A reply without its reasoning.
        tools: The schemas that give the arguments their types.
    """
    opening = _CALL_OPENING.search(text)
    if bare := _BARE.match(text):
        content, bodies = "", [bare[1]]
    elif opening and opening[0] == _MISTRAL:
        content, *bodies = text.split(_MISTRAL)
    else:
        content, bodies = _split_tagged(text)
    calls = (call for body in bodies for call in _read_body(body.strip()))
    return content.strip(), tuple(convert_call(call, tools) for call in calls)


def _split_tagged(text: str) -> tuple[str, list[str]]:
    outside, bodies, position = "", [], 0
    while (opening := text.find(_OPEN, position)) >= 0:
        start = opening + len(_OPEN)
        as_json = _JSON_BODY.match(text, start)
        if (end := as_json.end() if as_json else text.find(_CLOSE, start)) < 0:
            raise ValueError(f"a {_OPEN} tag is not closed")
        outside += text[position:opening]
        bodies.append(text[start:end])
        position = end + len(_CLOSE)
    if _CLOSE in (outside := outside + text[position:]):
        raise ValueError(f"a {_CLOSE} tag closes nothing")
    return outside, bodies


def _read_body(body: str) -> Iterator[ToolCall]:
    if found := _XML_FUNCTION.fullmatch(body):
        yield ToolCall(found[1], _read_unquoted(found[2], _XML_ARGUMENT))
    elif found := _GLM_FUNCTION.fullmatch(body):
        yield ToolCall(found[1], _read_unquoted(found[2], _GLM_ARGUMENT))
    elif found := _MISTRAL_NAMED.fullmatch(body):
        yield as_call({"name": found[1], "arguments": found[2]})
    else:
        parsed = load_json(body)
        yield from map(_read_json, parsed if isinstance(parsed, list) and parsed else [parsed])


def _read_json(given: Any) -> ToolCall:
    """Refuses arguments in any other place, since the tool would then run on its defaults."""
    call = as_call(given)
    place = "arguments" if "arguments" in given else "parameters"
    if stray := [key for key in given if key not in ("name", place, "id", "type")]:
        raise ValueError(f"{stray[0]!r:.60} is outside the call's arguments")
    return call


def _read_unquoted(text: str, argument: re.Pattern[str]) -> dict[str, Unquoted]:
    """Reads all of the text. transformers' parser would skip an argument that is not closed."""
    arguments, position = {}, 0
    while found := argument.match(text, position):
        if found[1] in arguments:
            raise ValueError(f"the argument '{found[1]}' is given twice")
        arguments[found[1]], position = Unquoted(found[2]), found.end()
    if rest := text[position:].strip():
        raise ValueError(f"this is not a complete argument: {rest[:60]!r}")
    return arguments


def as_call(given: Any) -> ToolCall:
    """Builds a call from a dict with a name and arguments. The arguments may be JSON text."""
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = given.get("arguments", given.get("parameters"))
    arguments = {} if arguments in (None, "", []) else arguments
    arguments = load_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments should be an object")
    return ToolCall(given["name"], arguments)


def write_calls(content: str, calls: Sequence[ToolCall]) -> str:
    """Writes a reply in the Hermes syntax, which is how replies from other sources are stored."""
    blocks = (f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return "\n".join(filter(None, [content, *blocks]))


def call_id(position: int, index: int) -> str:
    """Returns an id of exactly nine letters and digits, which some templates require."""
    return f"c{position:04d}{index:04d}"


def calls_message(content: str, calls: Sequence[ToolCall], position: int) -> Message:
    """Builds the assistant message at a `position` in the chat, with an id for each call."""
    listed = [
        {
            "id": call_id(position, index),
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


def as_error(result: Content) -> Content:
    """Makes the result of a failed call say so, since chat templates have no flag for it."""
    says_so = content_text(result).lower().startswith("error")
    return result if says_so else content_of("Error: ", result)


def result_message(call: dict[str, Any], result: Content) -> Message:
    """Builds the tool message that answers one entry of a message's `tool_calls`."""
    name = call["function"]["name"]
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}
