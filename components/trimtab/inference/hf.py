"""Samples padded batches with Hugging Face's `generate`."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList

from trimtab.inference.base import Sampler, SamplingRequest, SamplingResult
from trimtab.inference.sampling import SequenceState, extend_sequences
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import pack_padded


class HFSampler(Sampler):
    """Works with any causal language model, and is the reference for `PrefixCacheSampler`."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def update_weights(self, version: int) -> None:
        self.version = version

    def sleep(self) -> None:
        """Does nothing, since no memory is held between calls."""

    def sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int
    ) -> list[SamplingResult]:
        stop_ids = self._policy.chat_tokenizer.stop_ids
        sequences = [
            SequenceState(request, temperature, max_tokens, stop_ids) for request in requests
        ]
        lengths = [len(request.prompt) + max_tokens for request in requests]
        for batch in pack_padded(lengths, self._policy.cache_tokens()):
            self._generate([sequences[index] for index in batch], temperature, max_tokens)
        return [sequence.result(self.version) for sequence in sequences]

    def _generate(
        self, sequences: list[SequenceState], temperature: float, max_tokens: int
    ) -> None:
        model, chat_tokenizer = cast(Any, self._policy.model), self._policy.chat_tokenizer

        def force_sampled(_: Tensor, logits: Tensor) -> Tensor:
            """Samples the next tokens, and returns logits that force `generate` to take them."""
            rows = [row for row, each in enumerate(sequences) if not each.stop_reason]
            extend_sequences([sequences[row] for row in rows], logits, rows, temperature)
            forced = torch.full_like(logits, -torch.inf)
            for row, each in enumerate(sequences):
                forced[row, chat_tokenizer.end_id if each.stop_reason else each.ids[-1]] = 0
            return forced

        prompts = [torch.tensor(sequence.request.prompt) for sequence in sequences]
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        # The model's own defaults, such as a repetition penalty, would change the distribution.
        defaults, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                input_ids=ids.clamp(min=0).to(model.device),
                attention_mask=(ids >= 0).long().to(model.device),
                logits_processor=LogitsProcessorList([force_sampled]),
                max_new_tokens=max_tokens,
                eos_token_id=sorted(chat_tokenizer.stop_ids),
                pad_token_id=chat_tokenizer.end_id,
            )
        finally:
            model.generation_config = defaults
