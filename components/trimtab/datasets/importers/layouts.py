"""Finds the messages, tools and outcome in a record, which is a conversation or one API call."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.datasets.importers.fields import Fields, as_list, decode_json, is_empty
from trimtab.datasets.importers.image_files import place_images
from trimtab.datasets.importers.messages import (
    MARKED,
    STOP_FIELDS,
    TRUNCATED,
    LoggedMessage,
    is_cut_off,
    is_marked_bad,
    join_reply,
    read_messages,
    read_text,
    refuse_media,
)
from trimtab.datasets.records import RecordError
from trimtab.errors import ImageError

MAX_MESSAGES = 1000

_REQUESTS = ("request", "request_body", "inputs")
_RESPONSES = ("response", "response_body", "completion", "outputs")
_RESPONSE_MARKS = ("choices", "generations", "object", "role", "lc")
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_MEDIA = ("video", "audio")
_SESSIONS = ("episode_id", "session_id", "conversation_id", "thread_id")


@dataclass
class LoggedRecord:
    """Holds what one record of a log says."""

    chat: list[LoggedMessage] = field(default_factory=list)
    system: str = ""
    """The system text that was logged outside the messages."""
    tools: tuple[dict[str, Any], ...] = ()
    request_length: int = 0
    """For an API call, how many of the messages were sent. Only the others are its replies."""
    response_id: str = ""
    previous_response_id: str = ""
    """The response whose conversation the server put before these messages."""
    session: str = ""
    task_id: str = ""
    success: bool | None = None
    score: float | None = None
    is_marked_bad: bool = False
    ignored: set[str] = field(default_factory=set)
    """The names of the fields that were not read."""

    @property
    def is_api_call(self) -> bool:
        return self.request_length > 0

    @property
    def replies(self) -> list[LoggedMessage]:
        return [each for each in self.chat[self.request_length :] if each.role == "assistant"]


def read_record(given: Any, folder: Path = Path()) -> LoggedRecord:
    """Reads a record in any layout, or raises a RecordError. Pictures' paths start at `folder`."""
    fields, record = (
        Fields({"messages": given} if isinstance(given, list) else given),
        LoggedRecord(),
    )
    is_alpaca = fields.peek("instruction") and not _has_messages(fields)
    try:
        (_read_alpaca if is_alpaca else _read_chat)(fields, record)
        place_images(record.chat, fields, folder)
    except ImageError as error:
        raise RecordError(f"bad_content: {error}") from None
    # A field such as `video` may mean something else, so it counts only with its placeholder.
    texts = [each.text for each in record.chat]
    refuse_media(fields, *(name for name in _MEDIA if any(f"<{name}>" in text for text in texts)))
    record.task_id = fields.take_id("task_id")
    record.success, record.score = (
        fields.take_flag("success"),
        fields.take_number("score", "reward"),
    )
    record.is_marked_bad = is_marked_bad(fields)
    for reply in record.replies if record.is_marked_bad else ():
        reply.untrained = MARKED
    record.ignored |= fields.unread()
    return record


def _read_alpaca(fields: Fields, record: LoggedRecord) -> None:
    """Reads LLaMA-Factory's other layout: an instruction, an input, an output and any history."""
    question = "\n".join(filter(None, map(read_text, map(fields.take, ("instruction", "input")))))
    for pair in [*fields.take_list("history"), [question, fields.take("output", "response")]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise RecordError("bad_shape: history should hold pairs of a question and an answer")
        record.chat += read_messages([["user", pair[0]], ["assistant", pair[1]]], fields)
    _read_setup(fields, record)


def _read_chat(fields: Fields, record: LoggedRecord) -> None:
    request = _find_request(fields)
    if isinstance(stored := request.peek("prompt"), dict) and "id" in stored:
        raise RecordError(f"missing_history: the server kept its prompt {stored['id']!r:.60}")
    names = _RESPONSES if _has_messages(fields) else (*_RESPONSES, "output")
    record.chat = read_messages(_take_messages(request), request)
    _read_setup(request, record)
    if request is not fields and not record.tools:
        _read_setup(fields, record)
    record.previous_response_id = request.take_id("previous_response_id")
    ends_in_reply = bool(record.chat) and record.chat[-1].role == "assistant"
    has_response = any(not is_empty(fields.peek(name)) for name in names)
    if request is not fields or (has_response and not ends_in_reply):
        if request.take("conversation"):
            raise RecordError("missing_history: the server kept its earlier messages")
        record.session = fields.take_id(*_SESSIONS)
        _add_response(fields.take(*names), request, fields, record)
        if is_cut_off(fields, STOP_FIELDS):
            record.chat[-1].untrained = TRUNCATED


def _find_request(fields: Fields) -> Fields:
    """Returns the object that holds the messages: a logged request, or else the record itself."""
    for name in () if _has_messages(fields) else (*_REQUESTS, "input"):
        given = fields.peek(name)
        is_object = name in _REQUESTS and isinstance(given, str) and given.startswith("{")
        if is_object or isinstance(given, dict):
            return _open_body(fields.take(name), "request", fields)
    return fields


def _has_messages(fields: Fields) -> bool:
    return bool(fields.peek("messages") or fields.peek("conversations"))


def _open_body(given: Any, name: str, parent: Fields) -> Fields:
    """Opens a request or a response. An HTTP log, like OpenAI's batches, has it under `body`."""
    outer = Fields(given, name, parent)
    return Fields(body, name, parent) if (body := outer.take("body")) else outer


def _take_messages(request: Fields) -> list[Any]:
    listed = decode_json(request.take("messages", "conversations"))
    if not listed and (text := request.take("input", "prompt")):
        listed = _messages_or_text(text, "user")
    if not listed or not isinstance(listed, list):
        found = ", ".join(sorted(request.unread()))[:200] or "no other field"
        raise RecordError(
            "no_messages: it has no list under messages or conversations, and no text under "
            f"prompt or input. It has {found}"
        )
    match listed:
        case [[dict(), *_] as only]:  # LangChain logs a model's input as a batch of one.
            listed = list(only)
    if len(listed) > MAX_MESSAGES:
        raise RecordError(f"too_large: over {MAX_MESSAGES} messages")
    return listed


def _messages_or_text(given: Any, role: str) -> Any:
    """Returns a list of messages, which may be JSON text, or else plain text as one message."""
    if not isinstance(given, str | int | float):
        return given
    with suppress(RecordError):
        listed = decode_json(given)
        first = Fields(listed[0] if isinstance(listed, list) and listed else None)
        if first.peek("role") or first.peek("type") in _ITEM_TYPES:
            return listed
    return [{"role": role, "content": given}]


def _read_setup(fields: Fields, record: LoggedRecord) -> None:
    record.system = record.system or read_text(fields.take("system", "instructions"))
    listed = fields.take_list("tools", "functions")
    record.tools = tuple(_read_tool(Fields(each, "tool", fields)) for each in listed)


def _read_tool(tool: Fields) -> dict[str, Any]:
    """Returns a tool's schema in the layout of OpenAI's chat API, which chat templates take."""
    function = Fields(nested, "tool", tool) if (nested := tool.take("function")) else tool
    for each in (tool, function):
        each.take("type")
    function.take("cache_control")
    schema = {
        "name": function.take("name"),
        "description": function.take("description"),
        "parameters": decode_json(function.take("parameters", "input_schema", "inputschema")),
    }
    if not isinstance(schema["name"], str):
        raise RecordError("bad_shape: a tool has no name")
    given = {name: value for name, value in schema.items() if value is not None}
    return {"type": "function", "function": given | function.take_rest()}


def _add_response(given: Any, request: Fields, fields: Fields, record: LoggedRecord) -> None:
    """Appends the messages of an API call's response to those of its request."""
    if is_empty(given):
        raise RecordError("failed_call: it has a request but no response")
    with suppress(RecordError):  # Text is the reply itself, unless it is the JSON of a response.
        if isinstance(given, str) and any(map(Fields(given).peek, _RESPONSE_MARKS)):
            given = decode_json(given)
    if _is_stream(given):
        raise RecordError("streamed_response: log the finished response instead of its chunks")
    # Anthropic's API continues a last reply in the request, and vLLM does if it is asked to.
    is_continued = request.take_flag("continue_final_message")
    if isinstance(given, dict):
        response = _open_body(given, "response", fields)
        is_continued = is_continued or _is_anthropic(response)
        added = _read_response(response, record)
    else:
        added = read_messages(_messages_or_text(given, "assistant"), fields)
    if not added:
        raise RecordError("failed_call: its response holds no reply")
    if all(each.role == "assistant" for each in added):
        while len(added) > 1:
            join_reply(added[0], added.pop(1))
    if is_continued and record.chat and record.chat[-1].role == added[0].role == "assistant":
        join_reply(record.chat[-1], added[0], separator="")
        added[0] = record.chat.pop()
    if not record.chat:
        raise RecordError("no_messages: its request holds nothing to reply to")
    record.request_length = len(record.chat)
    record.chat += added


def _is_anthropic(response: Fields) -> bool:
    return response.peek("role") == "assistant" and bool(response.peek("stop_reason"))


def _is_stream(response: Any) -> bool:
    first = response[0] if isinstance(response, list) else response
    if not isinstance(first, dict):
        return isinstance(first, str) and first.startswith(("data: {", "event: "))
    kind = str(first.get("object") or first.get("type"))
    return kind in ("chat.completion.chunk", "message_start") or kind.startswith("response.")


def _read_response(response: Fields, record: LoggedRecord) -> list[LoggedMessage]:
    if error := response.take("error"):
        raise RecordError(f"failed_call: {error!s:.200}")
    record.response_id, holder = response.take_id("id"), response
    if choices := response.take_list("choices", "generations"):
        choices = [each for given in choices for each in as_list(given, "a choice")] or [{}]
        holder = Fields(choices[0], "choice", response)
        record.ignored |= {"every choice but the first"} if choices[1:] else set()
    is_truncated = is_cut_off(holder)
    if holder.peek("role") or holder.peek("lc") or holder.peek("type") == "ai":
        listed = [holder.take_rest()]
    else:
        listed = holder.take_list("message", "output")
    added = read_messages(listed, response)
    if added and is_truncated:
        added[-1].untrained = TRUNCATED
    return added
