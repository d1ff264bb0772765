"""Translates OpenAI's Responses API."""

import json
import time
from collections import OrderedDict
from collections.abc import Iterator
from itertools import groupby

from trimtab.chat.image_parts import image_urls
from trimtab.serving.chat_completions import read_tools, write_error
from trimtab.serving.protocol import (
    ApiError,
    ChatRequest,
    Completion,
    Conversation,
    Json,
    check_fields,
    read_response_format,
    read_text,
    unsupported,
)

__all__ = ["ResponseStore", "read_request", "write_error", "write_events", "write_response"]

_FIELDS = (
    *("input", "instructions", "previous_response_id", "tools", "tool_choice"),
    *("parallel_tool_calls", "text", "max_output_tokens", "include", "truncation"),
)
_MAX_STORED, _MAX_STORED_IMAGE_BYTES = 4096, 512 << 20


class ResponseStore:
    """Keeps the latest conversations, so that a request can give `previous_response_id`."""

    def __init__(self) -> None:
        self._items = OrderedDict[str, list[Json]]()
        self._image_bytes: dict[str, int] = {}

    def with_history(self, body: Json) -> Json:
        """Returns the request with the whole conversation as its `input`."""
        given, previous = body["input"], body.get("previous_response_id")
        if previous and previous not in self._items:
            message = f"Previous response with id '{previous}' not found."
            raise ApiError(message, "previous_response_not_found")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return body | {"input": [*self._items.get(previous or "", ()), *items]}

    def save(self, body: Json, response: Json) -> None:
        """Stores a response. `body` is what `with_history` returned."""
        if body.get("store") is not False:
            self._items[response["id"]] = [*body["input"], *response["output"]]
            if size := sum(map(len, image_urls(body["input"]))):
                self._image_bytes[response["id"]] = size
        while (
            len(self._items) > _MAX_STORED
            or sum(self._image_bytes.values()) > _MAX_STORED_IMAGE_BYTES
        ):
            self._image_bytes.pop(self._items.popitem(last=False)[0], None)


def read_request(body: Json) -> ChatRequest:
    sampling, conversation, text = check_fields(body, _FIELDS), Conversation(), body.get("text")
    if body.get("truncation") == "auto":
        raise unsupported("'truncation: auto'")
    # Reasoning is returned as plain text, so there is never any encrypted content to include.
    for name in set(body.get("include") or ()) - {"reasoning.encrypted_content"}:
        raise unsupported(f"'include: {name}'")
    if text and text.get("verbosity"):
        sampling["verbosity"] = text["verbosity"]
    if body.get("instructions"):
        conversation.add("system", body["instructions"])
    for is_reply, items in groupby(body["input"], _is_part_of_reply):
        (_add_reply if is_reply else _add_inputs)(conversation, list(items))
    return ChatRequest.of(
        messages=conversation.messages,
        **read_tools(body),
        response_schema=read_response_format(text and text.get("format")),
        max_tokens=body.get("max_output_tokens"),
        sampling=sampling,
    )


def _is_part_of_reply(item: Json) -> bool:
    return item.get("type") in ("reasoning", "function_call") or item.get("role") == "assistant"


def _add_reply(conversation: Conversation, items: list[Json]) -> None:
    """One reply is spread over consecutive items: its reasoning, its text and each call."""
    texts = [read_text(item["content"]) for item in items if "role" in item]
    thoughts = [read_text(item.get("content")) for item in items if item.get("type") == "reasoning"]
    calls = [(item["call_id"], item) for item in items if item.get("type") == "function_call"]
    conversation.add_reply("\n".join(filter(None, texts)), "\n".join(thoughts), calls)


def _add_inputs(conversation: Conversation, items: list[Json]) -> None:
    for item in items:
        if item.get("type") == "function_call_output":
            conversation.add_result(item["call_id"], item["output"])
        elif item.get("type", "message") == "message":
            conversation.add(item["role"], item["content"])
        else:
            raise unsupported(f"input of the type '{item['type']}'")


def write_response(body: Json, completion: Completion) -> Json:
    (choice,) = completion.choices
    status, output = "incomplete" if choice.is_cut else "completed", list[Json]()
    if choice.reasoning:
        part: Json = {"type": "reasoning_text", "text": choice.reasoning}
        item: Json = {"type": "reasoning", "id": f"rs_{completion.id}", "summary": []}
        output.append(item | {"content": [part]})
    if choice.content or not choice.calls:
        part = {"type": "output_text", "text": choice.content, "annotations": []}
        item = {"type": "message", "id": f"msg_{completion.id}", "role": "assistant"}
        output.append(item | {"status": status, "content": [part]})
    for call_id, call in choice.calls.items():
        item = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id}
        arguments = json.dumps(call.arguments)
        output.append(item | {"status": "completed", "name": call.name, "arguments": arguments})
    return {
        "id": f"resp_{completion.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": body["model"],
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if choice.is_cut else None,
        "output": output,
        "previous_response_id": body.get("previous_response_id"),
        "tools": body.get("tools") or [],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": completion.prompt_tokens + completion.reply_tokens,
        },
    }


def write_events(body: Json, response: Json) -> Iterator[Json]:
    started: Json = response | {"status": "in_progress", "output": [], "usage": None}
    events: list[tuple[str, Json]] = [
        ("created", {"response": started}),
        ("in_progress", {"response": started}),
    ]
    for index, item in enumerate(response["output"]):
        events += [(name, each | {"output_index": index}) for name, each in _item_events(item)]
    events.append((response["status"], {"response": response}))
    for number, (name, fields) in enumerate(events):
        yield {"type": f"response.{name}", "sequence_number": number, **fields}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    where: Json = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | {"arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        where |= {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", where | {"text": part["text"], "logprobs": []}
        yield "content_part.done", where | {"part": part}
    yield "output_item.done", {"item": item}
