"""The built-in actors: a local or vLLM model, the environment's expert, and a chat endpoint."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from transformers import PretrainedConfig

from trimtab.chat.formats import ReplyFormat, TagFormat, write_action
from trimtab.chat.grammar import Grammar, Grammars
from trimtab.chat.markup import read_react
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.chat.tool_calls import as_call, write_calls
from trimtab.episodes import Ids, StopReason, Tokens
from trimtab.errors import DivergedError, EpisodeError, SettingsError
from trimtab.inference.base import Sampler, SamplingRequest, SamplingResult
from trimtab.inference.local import local_sampler
from trimtab.models.policy import Policy
from trimtab.models.rope import short_context
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import Actor, ActorRequest, ActorWrapper, Reply, Response
from trimtab.utils.http import ChatClient, ChatCompletion

_SEED_LIMIT = 2**31  # Every server accepts seeds below this.
_CODE_FENCE = "```"


class Part(NamedTuple):
    """Holds what sampling and training need to know of one part of a mixture."""

    chat_tokenizer: ChatTokenizer
    limits: RolloutSettings
    weight: float = 1.0


@dataclass(frozen=True)
class ModelActor(Actor):
    """Samples replies from a model, and records their token ids and log-probabilities."""

    chat_tokenizer: ChatTokenizer
    sampler: Sampler
    limits: RolloutSettings
    temperature: float
    grammars: Grammars | None = None
    """If given, it constrains each reply to the format and the admissible actions."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    """The tokenizer and limits for each part of a mixture. All parts share the sampler's batch."""

    @property
    def concurrency(self) -> int | None:
        return self.sampler.concurrency

    def for_part(self, name: str) -> "ModelActor":
        """Returns the actor for one part of a mixture, or this one if `name` is empty."""
        if not name:
            return self
        chat_tokenizer, limits, _ = self.parts[name]
        return replace(self, chat_tokenizer=chat_tokenizer, limits=limits, parts={})

    def count_tokens(self, request: ActorRequest) -> int:
        own = self.for_part(request.part)
        return _count_tokens(request, own.chat_tokenizer, own.limits)

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        responses: dict[int, Response] = {}
        by_temperature = defaultdict[float, dict[int, SamplingRequest]](dict)
        actors = {name: self.for_part(name) for name in {request.part for request in requests}}
        for index, request in enumerate(requests):
            own = actors[request.part]
            prompt = _encode_prompt(request, own.chat_tokenizer, own.limits)
            if isinstance(prompt, tuple):
                temperature = request.sampling.get("temperature", self.temperature)
                by_temperature[temperature][index] = own._sampling_request(request, prompt)
            else:
                responses[index] = prompt
        for temperature, batch in by_temperature.items():
            longest = max(each.max_tokens or 0 for each in batch.values())
            results = self.sampler.sample(list(batch.values()), temperature, longest)
            for (index, asked), result in zip(batch.items(), results, strict=True):
                own = actors[requests[index].part]
                responses[index] = own._reply(requests[index], asked.prompt, result)
        return [responses[index] for index in range(len(requests))]

    def _sampling_request(self, request: ActorRequest, prompt: Ids) -> SamplingRequest:
        tokenizer, limit = self.chat_tokenizer, self.limits.max_reply_tokens
        stops_at_code = tokenizer.stops_at_code
        # A token holds at least one byte, so a new stop string lies within this many tokens.
        tail = max((len(text.encode()) + 1 for text in request.stop), default=0)

        def is_complete(ids: Sequence[int]) -> bool:
            if tail and _find_stop(
                str(tokenizer.tokenizer.decode(list(ids[-tail:]))), request.stop
            ):
                return True
            return stops_at_code and tokenizer.closes_code(ids)

        return SamplingRequest(
            prompt=prompt,
            seed=request.seed,
            grammar=self._grammar(request),
            is_complete=is_complete if tail or stops_at_code else None,
            group=request.group,
            max_tokens=min(request.max_tokens or limit, limit),
            stop_texts=request.stop + ((_CODE_FENCE,) if stops_at_code else ()),
            options=request.sampling,
        )

    def _reply(self, request: ActorRequest, prompt: Ids, result: SamplingResult) -> Reply:
        tokenizer = self.chat_tokenizer
        text = tokenizer.decode_reply(_call_opening(request, tokenizer) + result.ids)
        if stop_text := _find_stop(text, request.stop):
            text = text.partition(stop_text)[0]
        tokens = Tokens(tokenizer.hash, prompt, result.ids, result.logprobs)
        return Reply(text, result.stop_reason, tokens, result.version, stop_text)

    def _grammar(self, request: ActorRequest) -> Grammar | None:
        if self.grammars is None:
            return None
        if not request.admissible:
            raise SettingsError("collect.constrained needs an environment that lists its actions.")
        return self.grammars(request.admissible)


@dataclass(frozen=True)
class DivergenceSafeActor(ActorWrapper):
    """Ends the episodes of a diverged policy instead of raising, so that the guard can react."""

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        try:
            return self.actor(requests)
        except DivergedError:
            return [StopReason.DIVERGED] * len(requests)


@dataclass(frozen=True)
class ExpertActor(Actor):
    """Replies with the expert's action and no reasoning. Without an action, it ends the episode."""

    chat_tokenizer: ChatTokenizer
    format: ReplyFormat
    limits: RolloutSettings
    follows_expert = True

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        return [self._reply(request) for request in requests]

    def _reply(self, request: ActorRequest) -> Response:
        prompt = _encode_prompt(request, self.chat_tokenizer, self.limits)
        if not isinstance(prompt, tuple):
            return prompt
        if request.expert_action is None:
            return StopReason.DONE
        text = write_action(self.format, request.expert_action)
        return reply_from_text(text, request, self.chat_tokenizer, self.limits)


@dataclass(frozen=True)
class EndpointActor(Actor):
    """Gets replies from an OpenAI-compatible endpoint, and converts them to the reply format."""

    chat: ChatClient
    format: ReplyFormat
    options: Mapping[str, Any]
    """Fields to add to each request. A value of None leaves the field out."""
    reads_react: bool = False
    """Whether to convert "Thought: … Action: …" replies to tags."""

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        return self.chat.client.map(self._reply, requests)

    def _reply(self, request: ActorRequest) -> Reply:
        tools, seed = list(request.tools) or None, request.seed % _SEED_LIMIT
        options: dict[str, Any] = {"tools": tools, "seed": seed, "stop": list(request.stop) or None}
        if request.must_call:
            named = {"type": "function", "function": {"name": request.required_tool}}
            options["tool_choice"] = named if request.required_tool else "required"
        if "max_completion_tokens" not in self.options:
            options["max_tokens"] = request.max_tokens
        options |= self.options
        # The seed is part of the cache key even if the options keep it from the server.
        completion = self.chat.ask(request.messages, lambda each: each, request.seed, **options)
        if completion.is_cut:
            return Reply(completion.text, StopReason.REPLY_LIMIT)
        return Reply(self._to_reply_format(completion))

    def _to_reply_format(self, completion: ChatCompletion) -> str:
        text, reasoning = completion.text, completion.reasoning.strip()
        if not isinstance(self.format, TagFormat):
            return self.format.write(_text_with_calls(completion), reasoning)
        if self.reads_react and (found := read_react(text)):
            thought, action = found
            return self.format.write(action, thought)
        # A server may have moved the think block from the text to the reasoning field.
        if (parsed := TagFormat(thinking=False).parse(text)).well_formed:
            return self.format.write(parsed.actions[0], reasoning)
        return text


@dataclass(frozen=True)
class TeacherActor(Actor):
    """Gets demonstrations from an endpoint, and tokenizes them for the student model."""

    teacher: Actor
    chat_tokenizer: ChatTokenizer
    """The student's tokenizer. A prompt that is too long for the student is never sent."""
    limits: RolloutSettings

    def count_tokens(self, request: ActorRequest) -> int:
        return _count_tokens(request, self.chat_tokenizer, self.limits)

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        tokenizer, limits = self.chat_tokenizer, self.limits
        pairs = [(request, _encode_prompt(request, tokenizer, limits)) for request in requests]
        replies = iter(self.teacher([each for each, prompt in pairs if isinstance(prompt, tuple)]))

        def next_reply(request: ActorRequest) -> Response:
            reply = next(replies)
            if isinstance(reply, Reply) and reply.stop_reason is StopReason.END_OF_REPLY:
                return reply_from_text(reply.text, request, tokenizer, limits)
            return reply

        return [next_reply(each) if isinstance(prompt, tuple) else prompt for each, prompt in pairs]


def local_actor(
    policy: Policy, limits: RolloutSettings, temperature: float, grammars: Grammars | None = None
) -> ModelActor:
    """Builds a `ModelActor` that samples from the policy in this process."""
    check_context(policy.model.config, limits)
    return ModelActor(policy.chat_tokenizer, local_sampler(policy), limits, temperature, grammars)


def check_context(config: PretrainedConfig, limits: RolloutSettings) -> None:
    """Raises a SettingsError if the longest prompt and reply exceed the model's context."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context and limits.max_total_tokens > context:
        raise SettingsError(
            f"rollout.max_prompt_tokens and max_reply_tokens add up to {limits.max_total_tokens}, "
            f"but the model takes {context} tokens at most."
        )
    if (short := short_context(config)) and limits.max_total_tokens > short:
        raise SettingsError(
            f"rollout.max_prompt_tokens and max_reply_tokens add up to {limits.max_total_tokens}, "
            f"but beyond {short} tokens this model's LongRoPE switches to other factors, so the "
            "sampler and the trainer would disagree. Lower them, or train a copy of the model "
            "whose config.json has the values of long_factor in short_factor too."
        )


def reply_from_text(
    text: str, request: ActorRequest, chat_tokenizer: ChatTokenizer, limits: RolloutSettings
) -> Response:
    """Tokenizes a reply that the model did not sample. One that is too long gets no tokens."""
    try:
        if chat_tokenizer.is_far_longer(text, limits.max_reply_tokens):
            return Reply(text, StopReason.REPLY_LIMIT)
        tokens = chat_tokenizer.tokens_for(request.messages, request.tools, text)
    except EpisodeError:
        return StopReason.TEMPLATE_LIMIT
    fits = len(tokens.reply) <= limits.max_reply_tokens
    return Reply(text, tokens=tokens) if fits else Reply(text, StopReason.REPLY_LIMIT)


def _encode_prompt(
    request: ActorRequest, chat_tokenizer: ChatTokenizer, limits: RolloutSettings
) -> Ids | Response:
    """Returns the prompt's token ids, or the reason why it can get no reply."""
    try:
        opening = _call_opening(request, chat_tokenizer)
        prompt = chat_tokenizer.encode_prompt_within(
            request.messages, request.tools, limits.max_prompt_tokens - len(opening)
        )
    except EpisodeError as error:
        return error
    return StopReason.PROMPT_LIMIT if prompt is None else prompt + opening


def _count_tokens(
    request: ActorRequest, chat_tokenizer: ChatTokenizer, limits: RolloutSettings
) -> int:
    count = chat_tokenizer.count_prompt(request.messages, request.tools, limits.max_prompt_tokens)
    return count + len(_call_opening(request, chat_tokenizer))


def _call_opening(request: ActorRequest, chat_tokenizer: ChatTokenizer) -> Ids:
    """Returns the start of a required call. It is part of the prompt, and so is not trained."""
    return chat_tokenizer.call_opening(request.required_tool) if request.must_call else ()


def _find_stop(text: str, stop: Sequence[str]) -> str | None:
    return min((each for each in stop if each in text), key=text.index, default=None)


def _text_with_calls(completion: ChatCompletion) -> str:
    try:
        return write_calls(completion.text, [as_call(call) for call in completion.calls])
    except ValueError:  # The unclosed tag makes the parser report a malformed call.
        return f"{completion.text}<tool_call>{completion.calls}"
