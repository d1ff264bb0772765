"""The request and answer that all three APIs are translated to, and their errors."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import BaseModel, Field, StrictBool, StrictInt, field_validator

from trimtab.chat.image_parts import is_image_part, join_parts, read_image_part
from trimtab.chat.tool_calls import as_call, as_error, calls_message, result_message
from trimtab.episodes import Message, ToolCall
from trimtab.errors import ImageError
from trimtab.images import Content, ImageBudget

Json = dict[str, Any]

UNSUPPORTED = "unsupported_parameter"
CONTEXT_EXCEEDED = "context_length_exceeded"
INVALID_IMAGE = "invalid_image"


class ApiError(Exception):
    """A request is refused. Each API writes this in the form that its clients expect."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


def unsupported(what: str) -> ApiError:
    return ApiError(f"Trimtab does not support {what}.", UNSUPPORTED)


class ChatRequest(BaseModel, frozen=True):
    """One call to the model, whichever API it came through."""

    messages: tuple[Message, ...] = Field(min_length=1)
    tools: tuple[Json, ...] = ()
    """The schemas of the function tools, as Chat Completions has them."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """With `required`, the one tool that must be called."""
    parallel_tool_calls: StrictBool = True
    response_schema: Json | None = None
    """The JSON schema that a reply without tool calls must satisfy."""
    stop: tuple[Annotated[str, Field(min_length=1, max_length=256)], ...] = Field((), max_length=16)
    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    n: StrictInt = Field(default=1, ge=1, le=128)
    sampling: Json = Field(default={})
    """The request's sampling parameters, such as `temperature`. Training overrides them."""

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Builds a request in which a field of None takes its default."""
        return cls(**{name: value for name, value in given.items() if value is not None})

    @field_validator("stop", mode="before")
    @classmethod
    def _allow_one_string(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given


@dataclass(frozen=True)
class Choice:
    """One reply, as the client gets it."""

    content: str
    reasoning: str
    calls: Mapping[str, ToolCall]
    """The tool calls, by their ids."""
    is_cut: bool
    stop_text: str | None = None
    """The stop string that ended the reply, if one did."""


@dataclass(frozen=True)
class Completion:
    """The answer to a `ChatRequest`."""

    id: str
    choices: tuple[Choice, ...]
    prompt_tokens: int
    reply_tokens: int


class Api(Protocol):
    """Translates one provider's API. A module with these functions implements it."""

    def read_request(self, body: Json) -> ChatRequest: ...

    def write_response(self, body: Json, completion: Completion) -> Json: ...

    def write_events(self, body: Json, response: Json) -> Iterable[Json | str]:
        """Returns the server-sent events that stream a whole response."""

    def write_error(self, error: ApiError) -> Json: ...


_SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed"),
    *("reasoning_effort", "reasoning", "thinking", "verbosity"),
)
# These concern a provider's billing, caching and logging, and cannot change a reply.
_ACCOUNT_FIELDS = (
    *("model", "stream", "stream_options", "user", "metadata", "store", "service_tier"),
    *("safety_identifier", "cache_control", "prompt_cache_key", "prompt_cache_retention"),
    "prompt_cache_options",
)


def check_fields(body: Json, supported: Collection[str]) -> Json:
    """Refuses the fields that an API does not read, and returns the sampling parameters."""
    for name, value in body.items():
        if value and name not in (*supported, *_SAMPLING_FIELDS, *_ACCOUNT_FIELDS):
            raise unsupported(f"the parameter '{name}'")
    return {name: body[name] for name in _SAMPLING_FIELDS if body.get(name) is not None}


def read_text(content: Any) -> str:
    """Returns the text of a message's content, which is a string or a list of typed parts."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content:
        if is_image_part(part):
            raise ImageError("only a user's message or a tool's result can hold a picture")
        if part["type"] not in ("text", "input_text", "output_text", "reasoning_text", "refusal"):
            raise unsupported(f"content of the type '{part['type']}'")
        texts.append(part["refusal" if part["type"] == "refusal" else "text"])
    return "\n".join(texts)


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """Builds a tool's schema, so that a tool gives the same prompt through every API."""
    if not isinstance(name, str) or not isinstance(parameters or {}, dict):
        raise ApiError("A tool needs a name, and an object as the schema of its parameters.")
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function}


def read_response_format(given: Json | None) -> Json | None:
    """Returns the JSON schema that a `response_format` asks for, if it asks for one."""
    if not given or given["type"] == "text":
        return None
    if given["type"] == "json_object":
        return {"type": "object"}
    if given["type"] != "json_schema":
        raise unsupported(f"the response format '{given['type']}'")
    return dict(given.get("json_schema", given).get("schema") or {})


@dataclass
class Conversation:
    """Collects a request's messages in the form that chat templates take.

    Call ids are replaced by ones that follow from a call's position, so that equal conversations
    give equal prompts and state keys.
    """

    messages: list[Message] = field(default_factory=list)
    _calls: dict[str, Json] = field(default_factory=dict)
    _images: ImageBudget = field(default_factory=ImageBudget)

    def add(self, role: str, content: Any) -> None:
        """Adds a system or user message."""
        if role not in ("system", "developer", "user"):
            raise unsupported(f"the role '{role}'")
        role = "user" if role == "user" else "system"
        read = self._read_content if role == "user" else read_text
        self.messages.append({"role": role, "content": read(content)})

    def add_reply(self, content: str, reasoning: str, calls: Sequence[tuple[str, Json]]) -> None:
        """Adds an assistant message. Each call is its id, and its `name` and `arguments`."""
        message = calls_message(content, [as_call(call) for _, call in calls], len(self.messages))
        self._calls.update(zip(dict(calls), message.get("tool_calls", ()), strict=False))
        self.messages.append(message | ({"reasoning_content": reasoning} if reasoning else {}))

    def add_result(self, call_id: str, content: Any, is_error: bool = False) -> None:
        """Adds the result of an earlier call."""
        if call_id not in self._calls:
            raise ApiError(f"A tool result answers '{call_id}', which is no earlier call's id.")
        result = as_error(self._read_content(content)) if is_error else self._read_content(content)
        self.messages.append(result_message(self._calls[call_id], result))

    def _read_content(self, content: Any) -> Content:
        if not isinstance(content, list) or not any(map(is_image_part, content)):
            return read_text(content)
        return join_parts(
            self._images.add(read_image_part(part)) if is_image_part(part) else read_text([part])
            for part in content
        )
