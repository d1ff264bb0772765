"""Imports logged conversations in OpenAI's or ShareGPT's format as episodes."""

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


@dataclass(frozen=True)
class Rejection:
    """Says which record of a log file was rejected, and why."""

    line: int
    reason: str
    details: str = ""

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}" + (f" ({self.details})" if self.details else "")


@dataclass
class _LoggedMessage:
    role: str
    text: str
    calls: list[ToolCall] = field(default_factory=list)
    call_ids: list[Any] = field(default_factory=list)
    """The ids of its tool calls or, for a tool result, the id of the call that it answers."""
    reasoning: str = ""
    train: bool = True


def import_logs(path: Path, tags: TagFormat | None) -> Iterator[tuple[int, Episode] | Rejection]:
    """Yields `(line, episode)` for each usable record of a file, and a Rejection for the others.

    Args:
        path: A log file, or a Parquet file that `write_episodes` wrote.
        tags: As in `read_conversation`.
    """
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


def read_conversation(record: Any, tags: TagFormat | None = None) -> Episode:
    """Converts one logged conversation to an episode, or raises a RecordError.

    Args:
        record: A list of messages, or an object with one under `messages` or `conversations`.
        tags: If given, ReAct replies are rewritten in this format, and other replies are not
            trained on.
    """
    fields = _lowercase_keys(
        {"messages": record} if isinstance(record, list) else record, "a record"
    )
    raw_messages = _decode_json(fields.get("messages") or fields.get("conversations") or [])
    if not raw_messages or not isinstance(raw_messages, list):
        raise RecordError("no_messages: it has no list under messages or conversations")
    if len(raw_messages) > MAX_MESSAGES:
        raise RecordError(f"too_large: over {MAX_MESSAGES} messages")
    chat = list(map(_read_message, raw_messages))
    if fields.get("system") and chat[0].role != "system":
        chat.insert(0, _LoggedMessage("system", _read_text(fields["system"])))
    tools = tuple(
        map(_read_tool, _as_list(fields.get("tools") or fields.get("functions"), "tools"))
    )
    turns = tuple(_build_turns(chat, tools, tags))
    if not any(turn.train for turn in turns):
        raise RecordError(
            "not_react: no reply to train on has exactly one Action:"
            if tags and turns
            else "nothing_to_train: it has no assistant's reply to a user that counts for the loss"
        )
    success, score = _read_outcome(fields)
    prompts = [logged.text for logged in chat if logged.role != "assistant"]
    task_id = str(fields.get("task_id") or f"log-{digest(prompts)}")
    return Episode(task_id, turns, StopReason.DONE, success, score)


def _build_turns(
    chat: list[_LoggedMessage], tools: tuple[Any, ...], tags: TagFormat | None
) -> Iterator[Turn]:
    messages: list[Message] = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []
    observations: list[str] = []
    for logged in chat:
        if logged.role == "assistant":
            reply, message, actions = _convert_reply(logged, tags, len(messages))
            if any(each["role"] == "user" for each in messages):
                observation, valid = "\n".join(observations), bool(actions)
                yield Turn(
                    messages=tuple(messages),
                    observation=observation,
                    state_key=observation,
                    reply=reply,
                    actions=actions,
                    rewards={},
                    valid=valid,
                    train=logged.train and valid,
                    tools=tools,
                )
            unanswered = list(zip(logged.call_ids, message.get("tool_calls", ()), strict=False))
            observations = []
        elif logged.role == "tool" and unanswered:
            index = next((i for i, (id, _) in enumerate(unanswered) if id in logged.call_ids), 0)
            message = result_message(unanswered.pop(index)[1], logged.text)
        else:  # A tool result without a matching call is treated as a user message.
            message = {
                "role": "system" if logged.role == "system" else "user",
                "content": logged.text,
            }
        messages.append(message)
        observations += [logged.text] if logged.role in ("user", "tool") else []


def _convert_reply(
    logged: _LoggedMessage, tags: TagFormat | None, position: int
) -> tuple[str, Message, tuple[str, ...]]:
    """Returns a reply's text, its message for later prompts, and its actions (none if invalid)."""
    if tags and not logged.calls:
        found = read_react(logged.text)
        text = tags.write(found[1], found[0]) if found else logged.text
        parsed = tags.parse(text)
        return text, calls_message(text, (), position), parsed.actions if parsed.well_formed else ()
    text = ToolFormat().write(logged.text, logged.reasoning)
    actions = tuple(map(str, logged.calls)) or tuple(filter(None, [logged.text.strip()]))
    message = calls_message(text, logged.calls, position)
    return write_calls(text, logged.calls), message, () if tags else actions


def _read_message(given: Any) -> _LoggedMessage:
    fields = _lowercase_keys(given, "a message")
    role_name = str(fields.get("role") or fields.get("from")).strip().lower()
    if (role := _ROLES.get(role_name)) is None:
        raise RecordError(f"unknown_role: '{role_name[:40]}'")
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    if role == "call":
        content, calls = "", _as_list(content, "a function call")
    else:
        calls = _as_list(fields.get("tool_calls") or fields.get("function_call"), "tool_calls")
    if content is None and not calls:
        raise RecordError(f"bad_content: a message from '{role_name}' has no content or value")
    calls = [_lowercase_keys(call, "a tool call") for call in calls]
    flag = fields.get("weight") if fields.get("loss") is None else fields["loss"]
    return _LoggedMessage(
        role="assistant" if role == "call" else role,
        text=_read_text(content),
        calls=list(map(_read_call, calls)),
        call_ids=[call.get("id") for call in calls] or [fields.get("tool_call_id")],
        reasoning=_read_text(fields.get("reasoning_content") or fields.get("reasoning")),
        train=flag is None or _read_flag(flag, "loss"),
    )


def _read_call(call: dict[str, Any]) -> ToolCall:
    function = _lowercase_keys(call.get("function") or call, "a tool call")
    try:
        return as_call(function | {"arguments": _decode_json(function.get("arguments") or {})})
    except (ValueError, RecordError) as error:
        raise RecordError(f"bad_tool_call: {error}") from None


def _read_tool(given: Any) -> dict[str, Any]:
    fields = _lowercase_keys(given, "a tool")
    function = _lowercase_keys(fields.get("function") or fields, "a tool")
    if not isinstance(function.get("name"), str):
        raise RecordError("bad_shape: a tool has no name")
    return {"type": "function", "function": {k: v for k, v in function.items() if k != "type"}}


def _read_outcome(fields: dict[str, Any]) -> tuple[bool, float]:
    """Returns success and score. A log that gives neither counts as a success with score 1."""
    given = fields.get("reward") if fields.get("score") is None else fields["score"]
    try:
        score = 1.0 if given in (None, "") else float(given)
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise RecordError(f"bad_shape: its score is {given!r:.40}, and should be a number")
    success = fields.get("success")
    return (score > 0 if success in (None, "") else _read_flag(success, "success")), score


def _read_flag(value: Any, name: str) -> bool:
    if isinstance(value, int | float):
        return value > 0
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise RecordError(f"bad_shape: {name} is {value!r:.40}, and should be true or false")
    return flag


def _read_text(content: Any) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
    if isinstance(content, list | dict):
        raise RecordError("bad_content: a message holds something other than text")
    return "" if content is None else str(content)


def _lowercase_keys(given: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise RecordError(f"bad_shape: {what} should be an object")
    return {key.strip().lower(): value for key, value in given.items()}


def _decode_json(given: Any) -> Any:
    """Decodes JSON text, which is how tables store lists and objects."""
    return parse_json(given) if isinstance(given, str) else given


def _as_list(given: Any, what: str) -> list[Any]:
    value = _decode_json(given or [])
    if not isinstance(value, list | dict):
        raise RecordError(f"bad_shape: {what} should be an object or a list")
    return value if isinstance(value, list) else [value]
