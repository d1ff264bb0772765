"""Answers a `ChatRequest` with an actor. Training and `trimtab serve` share this code."""

import asyncio
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from trimtab.chat.formats import ToolFormat, split_tool_reply
from trimtab.chat.markup import reasoning_text
from trimtab.chat.settings import PromptSettings
from trimtab.episodes import Message, StopReason, ToolCall
from trimtab.errors import EpisodeError
from trimtab.rollout.source import ActorRequest, Reply, Response
from trimtab.serving.batching import Batcher
from trimtab.serving.protocol import (
    CONTEXT_EXCEEDED,
    ApiError,
    ChatRequest,
    Choice,
    Completion,
    Json,
    unsupported,
)
from trimtab.utils.hashing import derive_seed, digest

TEMPLATE_ERROR = "template_error"
_FENCED = re.compile(r"```(?:json)?\n(.*)\n```", re.DOTALL)


@dataclass(frozen=True)
class Sample:
    """One reply: as the actor gave it, and as the client gets it."""

    request: ActorRequest
    reply: Reply
    choice: Choice
    invalid_reason: str = ""
    breaks_schema: bool = False


@dataclass(frozen=True)
class ChatModel:
    """Renders requests, samples their replies and reads the tool calls in them."""

    batcher: Batcher
    prompt: PromptSettings
    max_prompt_tokens: int

    async def count_tokens(self, request: ChatRequest) -> int:
        if (count := await self._count(request)) is None:
            raise unsupported("counting the tokens of another endpoint's model")
        return count

    async def check(self, request: ChatRequest) -> int | None:
        """Refuses a request that can get no reply, and returns its prompt's length if known."""
        names = [tool["function"]["name"] for tool in request.tools]
        if request.tool_choice == "required" and not names:
            raise ApiError("tool_choice requires a call, but the request has no tools.")
        if request.required_tool not in (None, *names):
            raise ApiError(f"tool_choice names '{request.required_tool}', which is not a tool.")
        try:
            Draft202012Validator.check_schema(request.response_schema or {})
        except SchemaError as error:
            raise ApiError(f"The response format is no JSON schema: {error.message}") from error
        if (count := await self._count(request)) and count > self.max_prompt_tokens:
            raise self.overflow(count)
        return count

    def overflow(self, count: int | None = None) -> ApiError:
        """Returns the error for a long prompt, in the words that clients look for."""
        limit = self.max_prompt_tokens
        return ApiError(
            f"prompt is too long: {count or f'over {limit}'} tokens > {limit} maximum. "
            f"This model's maximum context length is {limit} tokens.",
            CONTEXT_EXCEEDED,
        )

    async def sample(
        self, request: ChatRequest, seed: int, group: int = 0, sampling: Json | None = None
    ) -> Sequence[Sample | StopReason | EpisodeError]:
        """Samples `request.n` replies.

        Args:
            request: The request, which `check` has accepted.
            seed: Seeds the replies, and gives their tool calls' ids.
            group: An id that is equal for requests that are likely to share a prefix.
            sampling: Sampling parameters that replace the actor's own.

        Returns:
            Each reply, or the reason why there is none.
        """
        first = replace(_actor_request(request), group=group, sampling=sampling or {})
        asked = [replace(first, seed=derive_seed(seed, index)) for index in range(request.n)]
        responses: list[Response] = await asyncio.gather(*map(self.batcher.submit, asked))
        return [
            self._read(request, each, response) if isinstance(response, Reply) else response
            for each, response in zip(asked, responses, strict=True)
        ]

    async def _count(self, request: ChatRequest) -> int | None:
        try:
            return await asyncio.to_thread(self.batcher.actor.count_tokens, _actor_request(request))
        except EpisodeError as error:
            raise ApiError(f"The request cannot be rendered: {error}.", TEMPLATE_ERROR) from error

    def _read(self, request: ChatRequest, asked: ActorRequest, reply: Reply) -> Sample:
        # In the other formats, the tags are for the client to read.
        has_reasoning = self.prompt.format == "tools" and self.prompt.thinking
        reasoning, content = split_tool_reply(reply.text) if has_reasoning else ("", reply.text)
        content = content.lstrip() if reasoning else content
        calls: Sequence[ToolCall] = ()
        problem = "" if content.strip() else "The reply is empty."
        if asked.tools and not problem:
            parsed = ToolFormat().parse(content, asked.tools)
            # A call that cannot be read reaches the client as text. Other faults are left to it.
            if parsed.calls:
                content, calls = parsed.content, parsed.calls
            problem = parsed.invalid_reason or _unmet_tool_choice(request, calls)
        calls = calls if request.parallel_tool_calls else calls[:1]
        is_cut, mismatch = reply.stop_reason is StopReason.REPLY_LIMIT, ""
        if request.response_schema is not None and not calls:
            content = found[1] if (found := _FENCED.fullmatch(content.strip())) else content
            mismatch = _schema_mismatch(content, request.response_schema)
        choice = Choice(
            content=content,
            reasoning=reasoning_text(reasoning),
            calls={f"call_{digest([asked.seed, place])}": each for place, each in enumerate(calls)},
            is_cut=is_cut,
            stop_text=reply.stop_text,
        )
        # A client may ask for a cut reply, as for a label of one token.
        was_asked = reply.tokens and len(reply.tokens.reply) == request.max_tokens
        if is_cut and (mismatch or problem or not was_asked):
            return Sample(asked, reply, choice, "The reply was cut at its token limit.")
        return Sample(asked, reply, choice, mismatch or problem, bool(mismatch))


def to_completion(samples: Sequence[Sample]) -> Completion:
    """Builds the client's answer. It raises if a reply breaks the request's response format."""
    for sample in samples:
        if sample.breaks_schema:
            raise ApiError(sample.invalid_reason, "json_validate_failed")
    tokens = [sample.reply.tokens for sample in samples if sample.reply.tokens]
    return Completion(
        id=digest(samples[0].request.seed),
        choices=tuple(sample.choice for sample in samples),
        prompt_tokens=len(tokens[0].prompt) if tokens else 0,
        reply_tokens=sum(len(each.reply) for each in tokens),
    )


def _actor_request(request: ChatRequest) -> ActorRequest:
    return ActorRequest(
        messages=_with_schema(request.messages, request.response_schema),
        tools=() if request.tool_choice == "none" else request.tools,
        admissible=None,
        seed=0,
        max_tokens=request.max_tokens,
        stop=request.stop,
        must_call=request.tool_choice == "required",
        required_tool=request.required_tool,
    )


def _with_schema(messages: tuple[Message, ...], schema: Json | None) -> tuple[Message, ...]:
    """Tells the model of the response format, in the system message."""
    if schema is None:
        return messages
    text = f"Answer only with JSON that fits this schema: {json.dumps(schema, ensure_ascii=False)}"
    if messages[0]["role"] != "system":
        return {"role": "system", "content": text}, *messages
    return messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]


def _unmet_tool_choice(request: ChatRequest, calls: Sequence[ToolCall]) -> str:
    if request.tool_choice == "required" and not calls:
        return "The request required a tool call, and the reply made none."
    if len(calls) > 1 and not request.parallel_tool_calls:
        return f"The request allowed one tool call, and the reply made {len(calls)}."
    return ""


def _schema_mismatch(content: str, schema: Json) -> str:
    validator = Draft202012Validator(schema, registry=Registry())  # It fetches no `$ref`.
    try:
        error = best_match(validator.iter_errors(json.loads(content)))
    except (ValueError, RecursionError) as problem:
        return f"The reply is not JSON: {problem}."
    except Unresolvable as problem:
        return f"The response format refers to a schema that it does not hold: {problem.ref}."
    return f"The reply does not fit the response format: {error.message:.200}." if error else ""
