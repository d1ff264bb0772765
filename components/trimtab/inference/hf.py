"""Samples padded batches through `generate`: the oracle, and the path that any model can take."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList

from trimtab.inference.base import Sampler, SamplingRequest, SamplingResult
from trimtab.inference.sampling import SequenceState, to_logprobs
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import pack_padded


class HFSampler(Sampler):
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def update_weights(self, version: int) -> None:
        self.version = version

    def sleep(self) -> None:
        """It keeps nothing between calls."""

    def sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int
    ) -> list[SamplingResult]:
        stop_ids = self._policy.chat_tokenizer.stop_ids
        replies = [
            SequenceState(request, temperature, max_tokens, stop_ids) for request in requests
        ]
        lengths = [len(request.prompt) + max_tokens for request in requests]
        for batch in pack_padded(lengths, self._policy.compute.cache_tokens):
            self._generate([replies[index] for index in batch], temperature, max_tokens)
        return [reply.finish(self.version) for reply in replies]

    def _generate(self, replies: list[SequenceState], temperature: float, max_tokens: int) -> None:
        model, chat_tokenizer = cast(Any, self._policy.model), self._policy.chat_tokenizer

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            """Draws each token here, and leaves `generate` no other choice."""
            chosen = torch.full_like(logits, -torch.inf)
            for row, logprobs in enumerate(to_logprobs(logits, temperature)):
                if not replies[row].stop_reason:
                    replies[row].draw(logprobs)
                chosen[
                    row, chat_tokenizer.end_id if replies[row].stop_reason else replies[row].ids[-1]
                ] = 0
            return chosen

        prompts = [torch.tensor(reply.request.prompt) for reply in replies]
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        # The model's own defaults, such as a repetition penalty, would bend the distribution.
        defaults, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                input_ids=ids.clamp(min=0).to(model.device),
                attention_mask=(ids >= 0).long().to(model.device),
                logits_processor=LogitsProcessorList([choose]),
                max_new_tokens=max_tokens,
                eos_token_id=sorted(chat_tokenizer.stop_ids),
                pad_token_id=chat_tokenizer.end_id,
            )
        finally:
            model.generation_config = defaults
