"""The actors that training uses: a model, and the environment's expert."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.chat.formats import ReplyFormat, TagFormat, write_action
from trimtab.chat.grammar import Grammar, Grammars
from trimtab.chat.markup import read_react
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.chat.tool_calls import as_call, write_calls
from trimtab.episodes import Ids, StopReason, Tokens
from trimtab.errors import DivergedError, EpisodeError, SettingsError
from trimtab.inference.base import Sampler, SamplingRequest
from trimtab.inference.local import local_sampler
from trimtab.models.policy import Policy
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import ActorRequest, Reply, Response
from trimtab.utils.http import ChatClient, ChatCompletion


def prompt_for(
    request: ActorRequest, chat_tokenizer: ChatTokenizer, limits: RolloutSettings
) -> Ids | Response:
    """The prompt's ids, or why there can be no reply to it."""
    try:
        prompt = chat_tokenizer.encode_prompt(request.messages, request.tools)
    except EpisodeError as error:
        return error
    return prompt if len(prompt) <= limits.max_prompt_tokens else StopReason.PROMPT_LIMIT


def written_reply(
    text: str, request: ActorRequest, chat_tokenizer: ChatTokenizer, limits: RolloutSettings
) -> Reply:
    """A reply that the model did not sample, with the ids that it would have taken."""
    tokens = chat_tokenizer.tokens_for(request.messages, request.tools, text)
    fits = len(tokens.reply) <= limits.max_reply_tokens
    return Reply(text, tokens=tokens) if fits else Reply(text, StopReason.REPLY_LIMIT)


@dataclass(frozen=True)
class ModelActor:
    chat_tokenizer: ChatTokenizer
    sampler: Sampler
    limits: RolloutSettings
    temperature: float
    grammars: Grammars | None = None

    @property
    def concurrency(self) -> int | None:
        return self.sampler.concurrency

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        prompts = [prompt_for(request, self.chat_tokenizer, self.limits) for request in requests]
        is_complete = self.chat_tokenizer.closes_code if self.chat_tokenizer.stops_at_code else None
        sampling_requests = [
            SamplingRequest(
                prompt, request.seed, self._grammar(request), is_complete, request.group
            )
            for request, prompt in zip(requests, prompts, strict=True)
            if isinstance(prompt, tuple)
        ]
        samples = iter(
            self.sampler.sample(sampling_requests, self.temperature, self.limits.max_reply_tokens)
        )

        def reply_to(prompt: Ids) -> Reply:
            sample = next(samples)
            tokens = Tokens(self.chat_tokenizer.hash, prompt, sample.ids, sample.logprobs)
            text = self.chat_tokenizer.decode_reply(sample.ids)
            return Reply(text, sample.stop_reason, tokens, sample.version)

        return [reply_to(prompt) if isinstance(prompt, tuple) else prompt for prompt in prompts]

    def _grammar(self, request: ActorRequest) -> Grammar | None:
        if self.grammars is None:
            return None
        if not request.admissible:
            raise SettingsError("collect.constrained needs an environment that lists its actions.")
        return self.grammars(request.admissible)


@dataclass(frozen=True)
class DivergenceSafeActor:
    """A policy in training may diverge. It then loses its episodes, which the guard can judge."""

    actor: ModelActor

    @property
    def concurrency(self) -> int | None:
        return self.actor.concurrency

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        try:
            return self.actor(requests)
        except DivergedError:
            return [StopReason.DIVERGED] * len(requests)


@dataclass(frozen=True)
class ExpertActor:
    """Plays the environment's expert, with empty reasoning. It resigns where it sees no win."""

    chat_tokenizer: ChatTokenizer
    format: ReplyFormat
    limits: RolloutSettings
    follows_expert = True

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        return [self._reply(request) for request in requests]

    def _reply(self, request: ActorRequest) -> Response:
        if not isinstance(prompt := prompt_for(request, self.chat_tokenizer, self.limits), tuple):
            return prompt
        if request.expert_action is None:
            return StopReason.DONE
        return written_reply(
            write_action(self.format, request.expert_action),
            request,
            self.chat_tokenizer,
            self.limits,
        )


_SEEDS = 2**31  # What every server takes.


@dataclass(frozen=True)
class EndpointActor:
    chat: ChatClient
    format: ReplyFormat
    options: Mapping[str, Any]
    """Fields of each request. A None leaves one out."""
    reads_react: bool = False

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        return self.chat.client.map(self._reply, requests)

    def _reply(self, request: ActorRequest) -> Reply:
        options = {
            "tools": list(request.tools) or None,
            "seed": request.seed % _SEEDS,
            **self.options,
        }
        # The seed tells one attempt from another, even if the server is not sent it.
        answer = self.chat.ask(request.messages, lambda answer: answer, request.seed, **options)
        if answer.is_cut:
            return Reply(answer.text, StopReason.REPLY_LIMIT)
        return Reply(self._in_our_format(answer))

    def _in_our_format(self, answer: ChatCompletion) -> str:
        text, reasoning = answer.text, answer.reasoning.strip()
        if not isinstance(self.format, TagFormat):
            return self.format.write(_with_calls(answer), reasoning)
        if self.reads_react and (found := read_react(text)):
            return self.format.write(found[1], found[0])
        # A server may have taken the think block out of the reply.
        if (bare := TagFormat(thinking=False).parse(text)).well_formed:
            return self.format.write(bare.actions[0], reasoning)
        return text


def _with_calls(answer: ChatCompletion) -> str:
    try:
        return write_calls(answer.text, [as_call(call) for call in answer.calls])
    except ValueError:  # Kept as it came, to be played as the broken call that it is.
        return f"{answer.text}<tool_call>{answer.calls}"


@dataclass(frozen=True)
class TeacherActor:
    teacher: EndpointActor
    chat_tokenizer: ChatTokenizer
    """The student's: a prompt that is too long for it is not worth paying for."""
    limits: RolloutSettings

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        prompts = [prompt_for(request, self.chat_tokenizer, self.limits) for request in requests]
        asked = [
            request
            for request, each in zip(requests, prompts, strict=True)
            if isinstance(each, tuple)
        ]
        replies = iter(self.teacher(asked))

        def reply_to(request: ActorRequest) -> Response:
            reply = next(replies)
            if isinstance(reply, Reply) and reply.stop_reason is StopReason.END_OF_REPLY:
                return written_reply(reply.text, request, self.chat_tokenizer, self.limits)
            return reply

        return [
            reply_to(request) if isinstance(prompt, tuple) else prompt
            for request, prompt in zip(requests, prompts, strict=True)
        ]


def local_actor(
    policy: Policy, limits: RolloutSettings, temperature: float, grammars: Grammars | None = None
) -> ModelActor:
    check_context(policy, limits)
    return ModelActor(policy.chat_tokenizer, local_sampler(policy), limits, temperature, grammars)


def check_context(policy: Policy, limits: RolloutSettings) -> None:
    if (context := policy.context_length) and limits.max_total_tokens > context:
        raise SettingsError(
            f"rollout.max_prompt_tokens and max_reply_tokens add up to {limits.max_total_tokens}, "
            f"but the model takes {context} tokens at most."
        )
