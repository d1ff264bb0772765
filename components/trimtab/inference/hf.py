"""Samples padded batches, with Hugging Face's `generate` or from cached recurrent states."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList

from trimtab.episodes import position_shift
from trimtab.inference.base import SamplingRequest, SamplingResult
from trimtab.inference.cache_budget import BudgetedSampler
from trimtab.inference.sampling import SequenceState, extend_sequences
from trimtab.inference.state_cache import MODEL_TYPES, StateCache
from trimtab.models.inputs import Inputs, run_body
from trimtab.models.kernels.chunked_logprobs import OutputHead
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import Branch, pack_padded


class HFSampler(BudgetedSampler):
    """Works with any causal language model, and is the reference for `PrefixCacheSampler`.

    With `compute.prefix_tree`, the recurrent models that `StateCache` knows share their prefixes.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        model_type = policy.model.config.model_type
        self._shares_states = policy.compute.prefix_tree and model_type in MODEL_TYPES
        self._states: StateCache | None = None

    def _empty_cache(self) -> None:
        self._states = None

    def _sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int, budget: int
    ) -> list[SamplingResult]:
        stop_ids = self._policy.chat_tokenizer.stop_ids
        sequences = [
            SequenceState(request, temperature, max_tokens, stop_ids) for request in requests
        ]
        lengths = [len(request.prompt) + max_tokens for request in requests]
        if self._shares_states:
            # One half of the budget is for earlier prompts, and one for the running batch.
            per_pass = self._policy.logprob_model.tokens_per_pass
            states = self._states or StateCache(self._policy.model, budget // 2, per_pass)
            self._states = states
            # Neighbours in this order share the most, and `pack_padded` keeps it among equal sizes.
            order = sorted(range(len(requests)), key=lambda index: requests[index].prompt)
            for batch in pack_padded(
                [states.size_of(lengths[at]) for at in order], states.capacity
            ):
                _decode(states, [sequences[order[index]] for index in batch], temperature)
        else:
            takes_images = self._policy.chat_tokenizer.image_processor is not None
            generate = self._generate_with_images if takes_images else self._generate
            for batch in pack_padded(lengths, budget):
                generate([sequences[index] for index in batch], temperature, max_tokens)
        return [sequence.result(self.version) for sequence in sequences]

    @torch.no_grad()
    def _generate_with_images(
        self, sequences: list[SequenceState], temperature: float, max_tokens: int
    ) -> None:
        """Decodes without `generate`, which would encode every copy of a picture again."""
        model, prompts = self._policy.model, [sequence.request.prompt for sequence in sequences]
        path, head = np.arange(max(map(len, prompts))), OutputHead.of(model)
        gaps = [len(path) - len(prompt) for prompt in prompts]
        padded = [Branch(path, (0,) * n + ids, -n) for n, ids in zip(gaps, prompts, strict=True)]
        inputs, cache = Inputs.of(padded, model.device, len(prompts)), DynamicCache()
        mask = inputs.tokens.new_tensor(path >= np.array(gaps)[:, None])
        ends = inputs.tokens.new_tensor([[len(ids) + position_shift(ids)] for ids in prompts])
        for step in range(max_tokens):
            if not (rows := [row for row, each in enumerate(sequences) if not each.stop_reason]):
                return
            hidden = run_body(model, inputs, attention_mask=mask, cache=cache, use_cache=True)
            logits = head(hidden[:, -1])
            extend_sequences([sequences[row] for row in rows], logits, rows, temperature)
            inputs = Inputs(ends.new_tensor([each.ids[-1:] for each in sequences]), ends + step)
            mask = pad(mask, (0, 1), value=1)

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


def _decode(states: StateCache, sequences: list[SequenceState], temperature: float) -> None:
    """Samples the sequences to their ends. A finished one leaves the batch."""
    batch = states.prefill([sequence.request.prompt for sequence in sequences])
    while True:
        extend_sequences(sequences, batch.logits, range(len(sequences)), temperature)
        if not (rows := [row for row, each in enumerate(sequences) if not each.stop_reason]):
            return
        if len(rows) < len(sequences):
            batch.keep(rows)
            sequences = [sequences[row] for row in rows]
        batch.extend([(sequence.ids[-1],) for sequence in sequences])
