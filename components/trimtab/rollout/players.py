"""The actors that training uses: a model, and the environment's expert."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.episodes import Ids, StopReason, Tokens
from trimtab.errors import DivergedError, EpisodeError, SettingsError
from trimtab.policy.codec import ChatCodec
from trimtab.policy.formats import ReplyFormat, write_action
from trimtab.policy.grammar import Grammar, Grammars
from trimtab.rollout.actor import Cue, Reply, Response
from trimtab.rollout.sampler import Request, Sampler
from trimtab.rollout.settings import RolloutSettings


def prompt_for(cue: Cue, codec: ChatCodec, limits: RolloutSettings) -> Ids | Response:
    """The prompt's ids, or why there can be no reply to it."""
    try:
        prompt = codec.encode_prompt(cue.messages, cue.tools)
    except EpisodeError as error:
        return error
    return prompt if len(prompt) <= limits.max_prompt_tokens else StopReason.PROMPT_LIMIT


def written_reply(text: str, cue: Cue, codec: ChatCodec, limits: RolloutSettings) -> Reply:
    """A reply that the model did not sample, with the ids that it would have taken."""
    tokens = codec.tokens_for(cue.messages, cue.tools, text)
    fits = len(tokens.reply) <= limits.max_reply_tokens
    return Reply(text, tokens=tokens) if fits else Reply(text, StopReason.REPLY_LIMIT)


@dataclass(frozen=True)
class ModelActor:
    codec: ChatCodec
    sampler: Sampler
    limits: RolloutSettings
    temperature: float
    grammars: Grammars | None = None

    @property
    def concurrency(self) -> int | None:
        return self.sampler.concurrency

    def __call__(self, cues: Sequence[Cue]) -> list[Response]:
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

    def _grammar(self, cue: Cue) -> Grammar | None:
        if self.grammars is None:
            return None
        if not cue.admissible:
            raise SettingsError("collect.constrained needs an environment that lists its actions.")
        return self.grammars(cue.admissible)


@dataclass(frozen=True)
class Resigning:
    """A policy in training may diverge. It then loses its episodes, which the guard can judge."""

    actor: ModelActor

    @property
    def concurrency(self) -> int | None:
        return self.actor.concurrency

    def __call__(self, cues: Sequence[Cue]) -> list[Response]:
        try:
            return self.actor(cues)
        except DivergedError:
            return [StopReason.DIVERGED] * len(cues)


@dataclass(frozen=True)
class ExpertActor:
    """Plays the environment's expert, with empty reasoning. It resigns where it sees no win."""

    codec: ChatCodec
    format: ReplyFormat
    limits: RolloutSettings
    follows_expert = True

    def __call__(self, cues: Sequence[Cue]) -> list[Response]:
        return [self._reply(cue) for cue in cues]

    def _reply(self, cue: Cue) -> Response:
        if not isinstance(prompt := prompt_for(cue, self.codec, self.limits), tuple):
            return prompt
        if cue.advice is None:
            return StopReason.DONE
        return written_reply(write_action(self.format, cue.advice), cue, self.codec, self.limits)
