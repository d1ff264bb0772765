"""Translates Anthropic's Messages API."""

import json
from collections.abc import Iterator
from itertools import groupby

from trimtab.serving.protocol import (
    ApiError,
    ChatRequest,
    Completion,
    Conversation,
    Json,
    check_fields,
    function_tool,
    read_response_format,
    read_text,
    unsupported,
)

_FIELDS = (
    *("messages", "system", "tools", "tool_choice"),
    *("stop_sequences", "max_tokens", "output_config"),
)
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
}


def read_request(body: Json) -> ChatRequest:
    sampling, conversation = check_fields(body, _FIELDS), Conversation()
    if body.get("system"):
        conversation.add("system", body["system"])
    for message in body["messages"]:
        given = message["content"]
        blocks = [{"type": "text", "text": given}] if isinstance(given, str) else given
        if message["role"] == "assistant":
            _add_reply(conversation, blocks)
        else:
            _add_inputs(conversation, message["role"], blocks)
    if conversation.messages and conversation.messages[-1]["role"] == "assistant":
        raise unsupported("a last message of the assistant, which would prefill the reply")
    choice, output = body.get("tool_choice") or {"type": "auto"}, body.get("output_config") or {}
    return ChatRequest.of(
        messages=conversation.messages,
        tools=list(map(_read_tool, body.get("tools") or ())),
        tool_choice="required" if choice["type"] in ("any", "tool") else choice["type"],
        required_tool=choice.get("name"),
        parallel_tool_calls=not choice.get("disable_parallel_tool_use"),
        response_schema=read_response_format(output.get("format")),
        stop=body.get("stop_sequences"),
        max_tokens=body.get("max_tokens"),
        sampling=sampling | ({"effort": output["effort"]} if output.get("effort") else {}),
    )


def _read_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(f"tools of the type '{tool['type']}'")
    return function_tool(tool["name"], tool.get("description"), tool["input_schema"])


def _add_reply(conversation: Conversation, blocks: list[Json]) -> None:
    texts = [block for block in blocks if block["type"] not in ("thinking", "tool_use")]
    thoughts = [block["thinking"] for block in blocks if block["type"] == "thinking"]
    calls = [
        (block["id"], {"name": block["name"], "arguments": block["input"]})
        for block in blocks
        if block["type"] == "tool_use"
    ]
    conversation.add_reply(read_text(texts), "\n".join(thoughts), calls)


def _add_inputs(conversation: Conversation, role: str, blocks: list[Json]) -> None:
    for is_result, run in groupby(blocks, lambda block: block["type"] == "tool_result"):
        if not is_result:
            conversation.add(role, list(run))
            continue
        for block in run:
            is_error = bool(block.get("is_error"))
            conversation.add_result(block["tool_use_id"], block.get("content"), is_error)


def write_response(body: Json, completion: Completion) -> Json:
    (choice,) = completion.choices
    blocks: list[Json] = []
    if choice.reasoning:
        blocks.append({"type": "thinking", "thinking": choice.reasoning, "signature": "unsigned"})
    if choice.content or not choice.calls:
        blocks.append({"type": "text", "text": choice.content})
    for call_id, call in choice.calls.items():
        blocks.append(
            {"type": "tool_use", "id": call_id, "name": call.name, "input": call.arguments}
        )
    ended = "tool_use" if choice.calls else "stop_sequence" if choice.stop_text else "end_turn"
    return {
        "id": f"msg_{completion.id}",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": blocks,
        "stop_reason": "max_tokens" if choice.is_cut else ended,
        "stop_sequence": choice.stop_text,
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "output_tokens": completion.reply_tokens,
        },
    }


def write_events(body: Json, response: Json) -> Iterator[Json]:
    ending = {name: response[name] for name in ("stop_reason", "stop_sequence")}
    usage = response["usage"] | {"output_tokens": 0}
    started: Json = response | dict.fromkeys(ending) | {"content": [], "usage": usage}
    yield {"type": "message_start", "message": started}
    for index, block in enumerate(response["content"]):
        if (kind := block["type"]) == "tool_use":
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty, delta = block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": response["usage"]}
    yield {"type": "message_stop"}


def write_error(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}
