"""Reads a logged conversation, in OpenAI's or ShareGPT's shape, as an episode."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.chat.formats import TagFormat, ToolFormat
from trimtab.chat.markup import read_react
from trimtab.chat.tool_calls import as_call, calls_message, result_message, write_calls
from trimtab.datasets.records import RecordError, parse_json, read_records
from trimtab.datasets.storage import is_episode_file, read_episodes
from trimtab.episodes import Episode, Message, StopReason, ToolCall, Turn
from trimtab.utils.hashing import derive_seed, digest

MAX_MESSAGES = 1000

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass
class _Said:
    role: str
    text: str
    calls: list[ToolCall] = field(default_factory=list)
    call_ids: list[Any] = field(default_factory=list)
    """Those of its calls, or that of the call which it answers."""
    reasoning: str = ""
    train: bool = True


def read_conversation(record: Any, tags: TagFormat | None = None) -> Episode:
    """With `tags`, ReAct replies are rewritten in them, and other replies are not trained on."""
    fields = _lowered({"messages": record} if isinstance(record, list) else record, "a record")
    listed = _unpacked(fields.get("messages") or fields.get("conversations") or [])
    if not listed or not isinstance(listed, list):
        raise RecordError("no_messages: it has no list under messages or conversations")
    if len(listed) > MAX_MESSAGES:
        raise RecordError(f"too_large: over {MAX_MESSAGES} messages")
    chat = list(map(_read_message, listed))
    if fields.get("system") and chat[0].role != "system":
        chat.insert(0, _Said("system", _text(fields["system"])))
    tools = tuple(map(_read_tool, _list(fields.get("tools") or fields.get("functions"), "tools")))
    turns = tuple(_turns(chat, tools, tags))
    if not any(turn.train for turn in turns):
        raise RecordError(
            "not_react: no reply to train on has exactly one Action:"
            if tags and turns
            else "nothing_to_train: it has no assistant's reply to a user that counts for the loss"
        )
    success, score = _result(fields)
    prompts = [said.text for said in chat if said.role != "assistant"]
    task_id = str(fields.get("task_id") or f"log-{digest(prompts)}")
    return Episode(task_id, turns, StopReason.DONE, success, score)


def _turns(chat: list[_Said], tools: tuple[Any, ...], tags: TagFormat | None) -> Iterator[Turn]:
    messages: list[Message] = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []
    heard: list[str] = []
    for said in chat:
        if said.role == "assistant":
            reply, message, actions = _reply(said, tags, len(messages))
            if any(each["role"] == "user" for each in messages):
                seen, valid = "\n".join(heard), bool(actions)
                yield Turn(
                    *(tuple(messages), seen, seen, reply, actions, {}, valid),
                    train=said.train and valid,
                    tools=tools,
                )
            unanswered, heard = (
                list(zip(said.call_ids, message.get("tool_calls", ()), strict=False)),
                [],
            )
        elif said.role == "tool" and unanswered:
            at = next((at for at, (id, _) in enumerate(unanswered) if id in said.call_ids), 0)
            message = result_message(unanswered.pop(at)[1], said.text)
        else:  # A result that answers no call is an environment speaking.
            message = {"role": "system" if said.role == "system" else "user", "content": said.text}
        messages.append(message)
        heard += [said.text] if said.role in ("user", "tool") else []


def _reply(said: _Said, tags: TagFormat | None, place: int) -> tuple[str, Message, tuple[str, ...]]:
    """Its text, its message in later prompts, and its actions, which an unusable one lacks."""
    if tags and not said.calls:
        found = read_react(said.text)
        text = tags.write(found[1], found[0]) if found else said.text
        parsed = tags.parse(text)
        return text, calls_message(text, (), place), parsed.actions if parsed.well_formed else ()
    text = ToolFormat().write(said.text, said.reasoning)
    actions = tuple(map(str, said.calls)) or tuple(filter(None, [said.text.strip()]))
    message = calls_message(text, said.calls, place)
    return write_calls(text, said.calls), message, () if tags else actions


def _read_message(given: Any) -> _Said:
    fields = _lowered(given, "a message")
    named = str(fields.get("role") or fields.get("from")).strip().lower()
    if (role := _ROLES.get(named)) is None:
        raise RecordError(f"unknown_role: '{named[:40]}'")
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    if role == "call":
        content, calls = "", _list(content, "a function call")
    else:
        calls = _list(fields.get("tool_calls") or fields.get("function_call"), "tool_calls")
    if content is None and not calls:
        raise RecordError(f"bad_content: a message from '{named}' has no content or value")
    calls = [_lowered(call, "a tool call") for call in calls]
    flag = fields.get("weight") if fields.get("loss") is None else fields["loss"]
    return _Said(
        role="assistant" if role == "call" else role,
        text=_text(content),
        calls=list(map(_read_call, calls)),
        call_ids=[call.get("id") for call in calls] or [fields.get("tool_call_id")],
        reasoning=_text(fields.get("reasoning_content") or fields.get("reasoning")),
        train=flag is None or _flag(flag, "loss"),
    )


def _read_call(call: dict[str, Any]) -> ToolCall:
    function = _lowered(call.get("function") or call, "a tool call")
    try:
        return as_call(function | {"arguments": _unpacked(function.get("arguments") or {})})
    except (ValueError, RecordError) as error:
        raise RecordError(f"bad_tool_call: {error}") from None


def _read_tool(given: Any) -> dict[str, Any]:
    fields = _lowered(given, "a tool")
    function = _lowered(fields.get("function") or fields, "a tool")
    if not isinstance(function.get("name"), str):
        raise RecordError("bad_shape: a tool has no name")
    return {"type": "function", "function": {k: v for k, v in function.items() if k != "type"}}


def _result(fields: dict[str, Any]) -> tuple[bool, float]:
    """A log that does not say how it went is taken to have gone well."""
    given = fields.get("reward") if fields.get("score") is None else fields["score"]
    try:
        score = 1.0 if given in (None, "") else float(given)
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise RecordError(f"bad_shape: its score is {given!r:.40}, and should be a number")
    success = fields.get("success")
    return (score > 0 if success in (None, "") else _flag(success, "success")), score


def _flag(value: Any, name: str) -> bool:
    if isinstance(value, int | float):
        return value > 0
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise RecordError(f"bad_shape: {name} is {value!r:.40}, and should be true or false")
    return flag


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
    if isinstance(content, list | dict):
        raise RecordError("bad_content: a message holds something other than text")
    return "" if content is None else str(content)


def _lowered(given: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise RecordError(f"bad_shape: {what} should be an object")
    return {key.strip().lower(): value for key, value in given.items()}


def _unpacked(given: Any) -> Any:
    """Tables keep lists and objects as JSON text."""
    return parse_json(given) if isinstance(given, str) else given


def _list(given: Any, what: str) -> list[Any]:
    value = _unpacked(given or [])
    if not isinstance(value, list | dict):
        raise RecordError(f"bad_shape: {what} should be an object or a list")
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Rejection:
    line: int
    reason: str
    details: str = ""

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}" + (f" ({self.details})" if self.details else "")


def import_logs(path: Path, tags: TagFormat | None) -> Iterator[tuple[int, Episode] | Rejection]:
    """For each record, its line and its episode, or why there is none."""
    if is_episode_file(path):
        yield from enumerate(read_episodes(path), start=1)
        return
    first_lines: dict[int, int] = {}
    for record in read_records(path):
        try:
            episode = read_conversation(record.read(), tags)
        except RecordError as error:
            reason, _, details = str(error).partition(": ")
            yield Rejection(record.line, reason, details)
            continue
        key = derive_seed(episode.task_id, [turn.reply for turn in episode.turns])
        if key in first_lines:
            yield Rejection(record.line, "duplicate", f"of line {first_lines[key]}")
        else:
            first_lines[key] = record.line
            yield record.line, episode
