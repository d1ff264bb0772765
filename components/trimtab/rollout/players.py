"""The actors that training uses: a model, and the environment's expert."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.episodes import StopReason, Tokens
from trimtab.errors import SettingsError
from trimtab.policy.codec import ChatCodec
from trimtab.policy.formats import ReplyFormat
from trimtab.policy.grammar import Grammar, Grammars
from trimtab.rollout.actor import Cue, Reply
from trimtab.rollout.sampler import Request, Sampler
from trimtab.rollout.settings import RolloutSettings


@dataclass(frozen=True)
class ModelActor:
    codec: ChatCodec
    sampler: Sampler
    limits: RolloutSettings
    temperature: float
    grammars: Grammars | None = None

    def __call__(self, cues: Sequence[Cue]) -> list[Reply | StopReason]:
        prompts = [self.codec.encode_prompt(cue.messages) for cue in cues]
        requests = {
            index: Request(prompt, cue.seed, self._grammar(cue))
            for index, (cue, prompt) in enumerate(zip(cues, prompts, strict=True))
            if len(prompt) <= self.limits.max_prompt_tokens
        }
        samples = self.sampler.sample(
            list(requests.values()), self.temperature, self.limits.max_reply_tokens
        )
        replies: list[Reply | StopReason] = [StopReason.PROMPT_LIMIT] * len(cues)
        for index, sample in zip(requests, samples, strict=True):
            tokens = Tokens(self.codec.hash, prompts[index], sample.ids, sample.logprobs)
            text = self.codec.decode_reply(sample.ids)
            replies[index] = Reply(text, sample.stop_reason, tokens, self.sampler.version)
        return replies

    def _grammar(self, cue: Cue) -> Grammar | None:
        if self.grammars is None:
            return None
        if not cue.admissible:
            raise SettingsError("collect.constrained needs an environment that lists its actions.")
        return self.grammars(cue.admissible)


@dataclass(frozen=True)
class ExpertActor:
    """Plays the environment's expert, with empty reasoning. It resigns where it sees no win."""

    codec: ChatCodec
    format: ReplyFormat
    limits: RolloutSettings

    def __call__(self, cues: Sequence[Cue]) -> list[Reply | StopReason]:
        return [self._reply(cue) for cue in cues]

    def _reply(self, cue: Cue) -> Reply | StopReason:
        prompt = self.codec.encode_prompt(cue.messages)
        if len(prompt) > self.limits.max_prompt_tokens:
            return StopReason.PROMPT_LIMIT
        if (action := cue.environment.expert_action()) is None:
            return StopReason.DONE
        text = self.format.write(action)
        ids = self.codec.encode_reply(text)
        return Reply(text, tokens=Tokens(self.codec.hash, prompt, ids, (0.0,) * len(ids)))
