"""Rewrites a conversation into a shape that a chat template can show in full."""

import json
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

from trimtab.chat.arguments import Tools
from trimtab.chat.tool_calls import as_call, call_id, write_calls
from trimtab.episodes import Message, ToolCall
from trimtab.errors import EpisodeError
from trimtab.images import Content

TOOL_CALL_INSTRUCTION = write_calls(
    "To use a tool, reply:", [ToolCall("NAME", {"ARGUMENT": "VALUE"})]
)


def normalize(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool result its tool's name and place. Content without pictures becomes text."""
    names: dict[Any, str] = {}
    normal = []
    for message in messages:
        role = "system" if message["role"] == "developer" else message["role"]
        calls = message.get("tool_calls") or ()
        names |= {call.get("id"): call["function"]["name"] for call in calls}
        # Some templates take any message with this key for a call.
        kept = {key: value for key, value in message.items() if key != "tool_calls" or calls}
        if role == "tool" and not kept.get("name") and kept.get("tool_call_id") in names:
            kept["name"] = names[kept.get("tool_call_id")]
        normal.append(kept | {"role": role, "content": _as_content(message.get("content") or "")})
    return order_results(normal)


def order_results(messages: Sequence[Message]) -> list[Message]:
    """Puts each reply's results in the order of its calls, since most templates show no ids."""
    ordered, ids = list[Message](), list[Any]()
    for is_reply, group in groupby(messages, lambda message: message["role"] == "assistant"):
        run = list(group)
        if is_reply:
            ids = [call.get("id") for message in run for call in message.get("tool_calls", ())]
        results = [message for message in run if message["role"] == "tool"]
        if all(result.get("tool_call_id") in ids for result in results):
            results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        ordered += [results.pop(0) if message["role"] == "tool" else message for message in run]
    return ordered


def _as_content(content: Any) -> Content:
    """Joins adjacent texts by a line break."""
    if isinstance(content, str):
        return content
    joined: list[dict[str, Any]] = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and part.get("type") == "image":
            joined.append(part)
        elif not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise EpisodeError(
                f"a message can hold only text and pictures, and one holds {content!r:.80}"
            )
        else:
            before = [joined.pop()["text"]] if joined and joined[-1]["type"] == "text" else []
            joined.append({"type": "text", "text": "\n".join([*before, part["text"]])})
    return joined if len(joined) > 1 or joined[0]["type"] == "image" else joined[0]["text"]


def tools_as_text(messages: list[Message], tools: Tools) -> list[Message]:
    """Rewrites tools, calls and results as plain system, user and assistant messages."""
    plain: list[Message] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        calls = [as_call(call["function"]) for call in message.get("tool_calls", ())]
        if plain and role == plain[-1]["role"] == "user":
            plain[-1]["content"] += f"\n{content}"
        else:
            kept = {key: message[key] for key in message.keys() & {"reasoning_content"}}
            plain.append(kept | {"role": role, "content": write_calls(content, calls)})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        content = "\n\n".join([*system, f"Tools:\n{listed}", TOOL_CALL_INSTRUCTION])
        plain.insert(0, {"role": "system", "content": content})
    return plain


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Rewrites a message with several calls as one message for each, followed by its result."""
    split, remaining = [], messages[::-1]
    while remaining:
        message = remaining.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        results = []
        while remaining and remaining[-1]["role"] == "tool":
            results.append(remaining.pop())
        for index, call in enumerate(calls):
            text = {"role": "assistant", "content": ""} if index else message
            split += [text | {"tool_calls": [call]}, *results[index : index + 1]]
        split += results[len(calls) :]
    return split


def one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the opening system messages, and gives the text of any later one to the user."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    return [*join_same_roles(opening), *system_as_user(messages[len(opening) :])]


def system_as_user(messages: list[Message]) -> list[Message]:
    """Puts system text at the start of the user's next message, or else in a message of its own."""
    moved: list[Message] = []
    for message in reversed(messages):
        if message["role"] != "system":
            moved.append(message)
        elif moved and moved[-1]["role"] == "user":
            moved[-1] = _joined(message, moved[-1])
        else:
            moved.append(message | {"role": "user"})
    return moved[::-1]


def join_same_roles(messages: list[Message]) -> list[Message]:
    """Joins consecutive messages of one role. Tool results stay apart."""
    joined: list[Message] = []
    for message in messages:
        repeats = joined and joined[-1]["role"] == message["role"] != "tool"
        if repeats and "tool_calls" not in joined[-1]:
            joined[-1] = _joined(joined[-1], message)
        else:
            joined.append(message)
    return joined


def _joined(first: Message, second: Message) -> Message:
    return first | second | {"content": f"{first['content']}\n\n{second['content']}"}


def renumber_calls(messages: list[Message]) -> list[Message]:
    """Replaces the ids of calls, and of their results, by ids that every template accepts."""
    ids: dict[Any, str] = {}
    renumbered = []
    for position, message in enumerate(messages):
        calls = []
        for index, call in enumerate(message.get("tool_calls", ())):
            ids[call.get("id")] = call_id(position, index)
            calls.append(call | {"id": call_id(position, index)})
        if message["role"] == "tool" and message.get("tool_call_id") in ids:
            message = message | {"tool_call_id": ids[message.get("tool_call_id")]}
        renumbered.append(message | {"tool_calls": calls} if calls else message)
    return renumbered


def complete_schemas(tools: Tools) -> Tools:
    """Fills in the fields of a tool that OpenAI's API makes optional and some templates need."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": defaults | tool["function"]} for tool in tools]
