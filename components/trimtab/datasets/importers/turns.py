"""Builds a logged conversation's turns, and gives each tool result to the call that it answers."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from trimtab.chat.conversations import order_results
from trimtab.chat.formats import TagFormat, ToolFormat
from trimtab.chat.markup import read_react
from trimtab.chat.tool_calls import calls_message, result_message, write_calls
from trimtab.datasets.importers.fields import decode_json
from trimtab.datasets.importers.layouts import LoggedRecord
from trimtab.datasets.importers.messages import LoggedMessage
from trimtab.datasets.records import RecordError
from trimtab.episodes import Message, Turn, observation_key
from trimtab.images import Image, content_text, images_of

_WRAPPED_RESULTS = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)
_BETWEEN_RESULTS = re.compile(r"\n?</tool_response>\s*<tool_response>\n?")

# A call's id in the log, and its entry in the `tool_calls` of the message that was built for it.
_OpenCall = tuple[str, dict[str, Any]]


def _whole_chat(record: LoggedRecord) -> list[LoggedMessage]:
    """Returns a record's messages, with any system text from outside them at the start."""
    system, chat = record.system, record.chat
    if not system or (chat and chat[0].role == "system" and chat[0].text == system):
        return chat
    if chat and chat[0].role == "system":  # Many templates allow only one system message.
        system, chat = f"{system}\n\n{chat[0].text}", chat[1:]
    return [LoggedMessage("system", system), *chat]


def build_turns(record: LoggedRecord, tags: TagFormat | None) -> Iterator[Turn]:
    """Yields a turn for each of the record's own replies that follows a user's message."""
    messages: list[Message] = []
    calls, open_calls = list[_OpenCall](), list[_OpenCall]()
    own_replies = set(map(id, record.replies))
    observation, images, has_user = "", tuple[Image, ...](), False
    for is_reply, run in groupby(_whole_chat(record), lambda each: each.role == "assistant"):
        if not is_reply:
            added = _convert_inputs(list(run), open_calls)
            added = order_results([*messages[-1:], *added])[-len(added) :]
            messages += added
            inputs = [each["content"] for each in added if each["role"] != "system"]
            observation = "\n".join(content_text(each, "") for each in inputs)
            images = tuple(images_of(added))
            has_user = has_user or any(each["role"] == "user" for each in added)
            continue
        if open_calls != calls[len(calls) - len(open_calls) :]:
            raise RecordError(
                f"bad_tool_result: a call of {open_calls[0][1]['function']['name']!r:.40} has no "
                "result, so that of a later call would be read as its own"
            )
        for logged in run:
            reply, message, actions = _convert_reply(logged, tags, len(messages))
            if has_user and id(logged) in own_replies:
                yield Turn(
                    messages=tuple(messages),
                    observation=observation,
                    state_key=observation_key(observation, images),
                    reply=reply,
                    actions=actions,
                    rewards={},
                    valid=bool(actions),
                    train=bool(actions) and not logged.untrained,
                    tools=record.tools,
                    invalid_reason="" if actions else _why_invalid(reply, tags),
                    images=images,
                )
            ids = (call_id for call_id, _ in logged.calls)
            calls = list(zip(ids, message.get("tool_calls", ()), strict=True))
            open_calls = calls.copy()
            messages.append(message)
            observation, images = "", ()


def _convert_reply(
    logged: LoggedMessage, tags: TagFormat | None, position: int
) -> tuple[str, Message, tuple[str, ...]]:
    """Returns a reply's text, its message for later prompts, and its actions (none if invalid)."""
    calls = [call for _, call in logged.calls]
    text = ToolFormat().write(logged.text, logged.reasoning)
    if tags and not calls:
        if found := read_react(logged.text):
            text = tags.write(found[1], " ".join(filter(None, [logged.reasoning, found[0]])))
        parsed = tags.parse(text)
        return text, calls_message(text, (), position), parsed.actions if parsed.well_formed else ()
    actions = tuple(map(str, calls)) or tuple(filter(None, [logged.text.strip()]))
    message = calls_message(text if logged.text else text.rstrip(), calls, position)
    return write_calls(text, calls), message, () if tags else actions


def _why_invalid(reply: str, tags: TagFormat | None) -> str:
    return (tags or ToolFormat()).parse(reply).invalid_reason or "The reply has no action."


def _convert_inputs(inputs: list[LoggedMessage], open_calls: list[_OpenCall]) -> list[Message]:
    """Converts the messages between two replies, and removes answered calls from `open_calls`."""
    if calls := len(open_calls):
        inputs = _separate_results(inputs, calls)
    # Results that name no call can only be matched by their order, if each call has one.
    is_in_order = sum(each.role == "tool" for each in inputs) == calls
    converted = []
    for logged in inputs:
        if logged.role == "tool" and (calls or logged.call_id):
            converted.append(
                result_message(_take_call(logged, open_calls, is_in_order), logged.content)
            )
        else:  # In ReAct logs, a tool's result follows a reply in plain text.
            role = "system" if logged.role == "system" else "user"
            converted.append({"role": role, "content": logged.content})
    return converted


def _separate_results(inputs: list[LoggedMessage], calls: int) -> list[LoggedMessage]:
    """Splits a message that holds several results, in `<tool_response>` tags or in a JSON list."""
    separate = []
    for logged in inputs:
        is_anonymous = logged.role == "tool" and not (logged.call_id or logged.tool)
        wrapped = _WRAPPED_RESULTS.fullmatch(logged.text)
        if logged.parts:
            separate.append(logged)
            continue
        if wrapped and (is_anonymous or logged.role == "user"):
            texts = _BETWEEN_RESULTS.split(wrapped[1])
        elif is_anonymous and calls > 1 == sum(each.role == "tool" for each in inputs):
            texts = _listed_results(logged.text, calls) or _BETWEEN_RESULTS.split(logged.text)
        else:
            separate.append(logged)
            continue
        separate += [replace(logged, role="tool", text=text) for text in texts]
    return separate


def _listed_results(text: str, calls: int) -> list[str]:
    with suppress(RecordError):
        if isinstance(listed := decode_json(text), list) and len(listed) == calls:
            return [
                each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
                for each in listed
            ]
    return []


def _take_call(result: LoggedMessage, open_calls: list[_OpenCall], is_in_order: bool) -> Any:
    """Removes and returns the call that a result answers, by its id, its tool or its place."""
    if result.call_id and (not open_calls or any(call_id for call_id, _ in open_calls)):
        fitting = [each for each in open_calls if each[0] == result.call_id]
        if not fitting:
            raise RecordError(
                f"bad_tool_result: the reply before it has no open call {result.call_id!r:.40}"
            )
    else:
        named = [each for each in open_calls if each[1]["function"]["name"] == result.tool]
        fitting = named or open_calls
        if len(fitting) != 1 and not is_in_order:
            raise RecordError(
                "bad_tool_result: a reply's calls and results differ in number, and have no ids"
            )
    return open_calls.pop(open_calls.index(fitting[0]))[1]
