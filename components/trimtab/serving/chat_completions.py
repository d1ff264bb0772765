"""Translates OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator

from trimtab.serving.protocol import (
    ApiError,
    ChatRequest,
    Choice,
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
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("stop", "n", "max_tokens", "max_completion_tokens"),
)


def read_request(body: Json) -> ChatRequest:
    sampling, conversation = check_fields(body, _FIELDS), Conversation()
    for message in body["messages"]:
        if message["role"] == "assistant":
            calls = [(call["id"], call["function"]) for call in message.get("tool_calls") or ()]
            reasoning = message.get("reasoning_content") or message.get("reasoning")
            conversation.add_reply(read_text(message.get("content")), read_text(reasoning), calls)
        elif message["role"] == "tool":
            conversation.add_result(message["tool_call_id"], message["content"])
        else:
            conversation.add(message["role"], message["content"])
    return ChatRequest.of(
        messages=conversation.messages,
        **read_tools(body),
        response_schema=read_response_format(body.get("response_format")),
        stop=body.get("stop"),
        max_tokens=body.get("max_completion_tokens", body.get("max_tokens")),
        n=body.get("n"),
        sampling=sampling,
    )


def read_tools(body: Json) -> Json:
    """Reads the fields about tools. The Responses API has the same, but does not nest them."""
    tools, choice, required_tool = [], body.get("tool_choice"), None
    for tool in body.get("tools") or ():
        if tool["type"] != "function":
            raise unsupported(f"tools of the type '{tool['type']}'")
        given = tool.get("function", tool)
        tools.append(
            function_tool(given["name"], given.get("description"), given.get("parameters"))
        )
    if isinstance(choice, dict):
        if choice["type"] != "function":
            raise unsupported(f"a tool_choice of the type '{choice['type']}'")
        required_tool, choice = choice.get("function", choice)["name"], "required"
    return {
        "tools": tools,
        "tool_choice": choice,
        "required_tool": required_tool,
        "parallel_tool_calls": body.get("parallel_tool_calls"),
    }


def write_response(body: Json, completion: Completion) -> Json:
    return {
        "id": f"chatcmpl-{completion.id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body["model"],
        "choices": [_write_choice(*each) for each in enumerate(completion.choices)],
        "usage": {
            "prompt_tokens": completion.prompt_tokens,
            "completion_tokens": completion.reply_tokens,
            "total_tokens": completion.prompt_tokens + completion.reply_tokens,
        },
    }


def _write_choice(index: int, choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.content}
    if choice.reasoning:  # Clients look for it under either name.
        message |= {"reasoning": choice.reasoning, "reasoning_content": choice.reasoning}
    if choice.calls:
        message["content"] = choice.content or None
        message["tool_calls"] = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call_id, call in choice.calls.items()
        ]
    reason = "length" if choice.is_cut else "tool_calls" if choice.calls else "stop"
    return {"index": index, "message": message, "finish_reason": reason}


def write_events(body: Json, response: Json) -> Iterator[Json | str]:
    chunk = response | {"object": "chat.completion.chunk", "usage": None}
    for choice in response["choices"]:
        index, delta = choice["index"], dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": place} | call for place, call in enumerate(calls)]
        for part, reason in ((delta, None), ({}, choice["finish_reason"])):
            yield chunk | {"choices": [{"index": index, "delta": part, "finish_reason": reason}]}
    if (body.get("stream_options") or {}).get("include_usage"):
        yield chunk | {"choices": [], "usage": response["usage"]}
    yield "[DONE]"


def write_error(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
