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
from trimtab.inference.base import Request, Sampler
from trimtab.inference.local import local_sampler
from trimtab.models.policy import Policy
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import ActorRequest, Reply, Response
from trimtab.utils.http import Answer, Chat


def prompt_for(cue: ActorRequest, codec: ChatTokenizer, limits: RolloutSettings) -> Ids | Response:
    """The prompt's ids, or why there can be no reply to it."""
    try:
        prompt = codec.encode_prompt(cue.messages, cue.tools)
    except EpisodeError as error:
        return error
    return prompt if len(prompt) <= limits.max_prompt_tokens else StopReason.PROMPT_LIMIT


def written_reply(
    text: str, cue: ActorRequest, codec: ChatTokenizer, limits: RolloutSettings
) -> Reply:
    """A reply that the model did not sample, with the ids that it would have taken."""
    tokens = codec.tokens_for(cue.messages, cue.tools, text)
    fits = len(tokens.reply) <= limits.max_reply_tokens
    return Reply(text, tokens=tokens) if fits else Reply(text, StopReason.REPLY_LIMIT)


@dataclass(frozen=True)
class ModelActor:
    codec: ChatTokenizer
    sampler: Sampler
    limits: RolloutSettings
    temperature: float
    grammars: Grammars | None = None

    @property
    def concurrency(self) -> int | None:
        return self.sampler.concurrency

    def __call__(self, cues: Sequence[ActorRequest]) -> list[Response]:
        prompts = [prompt_for(cue, self.codec, self.limits) for cue in cues]
        is_complete = self.codec.closes_code if self.codec.stops_at_code else None
        requests = [
            Request(prompt, cue.seed, self._grammar(cue), is_complete, cue.group)
            for cue, prompt in zip(cues, prompts, strict=True)
            if isinstance(prompt, tuple)
        ]
        samples = iter(
            self.sampler.sample(requests, self.temperature, self.limits.max_reply_tokens)
        )

        def reply_to(prompt: Ids) -> Reply:
            sample = next(samples)
            tokens = Tokens(self.codec.hash, prompt, sample.ids, sample.logprobs)
            text = self.codec.decode_reply(sample.ids)
            return Reply(text, sample.stop_reason, tokens, sample.version)

        return [reply_to(prompt) if isinstance(prompt, tuple) else prompt for prompt in prompts]

    def _grammar(self, cue: ActorRequest) -> Grammar | None:
        if self.grammars is None:
            return None
        if not cue.admissible:
            raise SettingsError("collect.constrained needs an environment that lists its actions.")
        return self.grammars(cue.admissible)


@dataclass(frozen=True)
class DivergenceSafeActor:
    """A policy in training may diverge. It then loses its episodes, which the guard can judge."""

    actor: ModelActor

    @property
    def concurrency(self) -> int | None:
        return self.actor.concurrency

    def __call__(self, cues: Sequence[ActorRequest]) -> list[Response]:
        try:
            return self.actor(cues)
        except DivergedError:
            return [StopReason.DIVERGED] * len(cues)


@dataclass(frozen=True)
class ExpertActor:
    """Plays the environment's expert, with empty reasoning. It resigns where it sees no win."""

    codec: ChatTokenizer
    format: ReplyFormat
    limits: RolloutSettings
    follows_expert = True

    def __call__(self, cues: Sequence[ActorRequest]) -> list[Response]:
        return [self._reply(cue) for cue in cues]

    def _reply(self, cue: ActorRequest) -> Response:
        if not isinstance(prompt := prompt_for(cue, self.codec, self.limits), tuple):
            return prompt
        if cue.expert_action is None:
            return StopReason.DONE
        return written_reply(
            write_action(self.format, cue.expert_action), cue, self.codec, self.limits
        )


_SEEDS = 2**31  # What every server takes.


@dataclass(frozen=True)
class EndpointActor:
    chat: Chat
    format: ReplyFormat
    options: Mapping[str, Any]
    """Fields of each request. A None leaves one out."""
    reads_react: bool = False

    def __call__(self, cues: Sequence[ActorRequest]) -> Sequence[Response]:
        return self.chat.client.map(self._reply, cues)

    def _reply(self, cue: ActorRequest) -> Reply:
        options = {"tools": list(cue.tools) or None, "seed": cue.seed % _SEEDS, **self.options}
        # The seed tells one attempt from another, even if the server is not sent it.
        answer = self.chat.ask(cue.messages, lambda answer: answer, cue.seed, **options)
        if answer.is_cut:
            return Reply(answer.text, StopReason.REPLY_LIMIT)
        return Reply(self._in_our_format(answer))

    def _in_our_format(self, answer: Answer) -> str:
        text, reasoning = answer.text, answer.reasoning.strip()
        if not isinstance(self.format, TagFormat):
            return self.format.write(_with_calls(answer), reasoning)
        if self.reads_react and (found := read_react(text)):
            return self.format.write(found[1], found[0])
        # A server may have taken the think block out of the reply.
        if (bare := TagFormat(thinking=False).parse(text)).well_formed:
            return self.format.write(bare.actions[0], reasoning)
        return text


def _with_calls(answer: Answer) -> str:
    try:
        return write_calls(answer.text, [as_call(call) for call in answer.calls])
    except ValueError:  # Kept as it came, to be played as the broken call that it is.
        return f"{answer.text}<tool_call>{answer.calls}"


@dataclass(frozen=True)
class TeacherActor:
    teacher: EndpointActor
    codec: ChatTokenizer
    """The student's: a prompt that is too long for it is not worth paying for."""
    limits: RolloutSettings

    def __call__(self, cues: Sequence[ActorRequest]) -> list[Response]:
        prompts = [prompt_for(cue, self.codec, self.limits) for cue in cues]
        asked = [cue for cue, each in zip(cues, prompts, strict=True) if isinstance(each, tuple)]
        replies = iter(self.teacher(asked))

        def reply_to(cue: ActorRequest) -> Response:
            reply = next(replies)
            if isinstance(reply, Reply) and reply.stop_reason is StopReason.END_OF_REPLY:
                return written_reply(reply.text, cue, self.codec, self.limits)
            return reply

        return [
            reply_to(cue) if isinstance(prompt, tuple) else prompt
            for cue, prompt in zip(cues, prompts, strict=True)
        ]


def local_actor(
    policy: Policy, limits: RolloutSettings, temperature: float, grammars: Grammars | None = None
) -> ModelActor:
    check_context(policy, limits)
    return ModelActor(policy.codec, local_sampler(policy), limits, temperature, grammars)


def check_context(policy: Policy, limits: RolloutSettings) -> None:
    if (context := policy.context_length) and limits.longest > context:
        raise SettingsError(
            f"rollout.max_prompt_tokens and max_reply_tokens add up to {limits.longest}, "
            f"but the model takes {context} tokens at most."
        )
