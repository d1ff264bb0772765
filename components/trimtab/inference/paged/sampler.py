"""A local sampler that keeps decoding on the GPU, and runs the model only once on each prefix."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from trimtab.episodes import Row, position_shift
from trimtab.errors import DivergedError
from trimtab.inference.base import SamplingRequest, SamplingResult
from trimtab.inference.cache_budget import BudgetedSampler
from trimtab.inference.paged.cache import PagedKVCache
from trimtab.inference.paged.decoder import MAX_STEPS, Decoder
from trimtab.inference.sampling import SequenceState
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import pack_by_prefix
from trimtab.models.probes import describe_gap, failure_of, probe_rows

_MAX_LOGITS, _MAX_BATCH = 1 << 27, 1024
_MAX_PREFILL_TOKENS = 8192


class PagedSampler(BudgetedSampler):
    """Samples what `PrefixCacheSampler` samples, up to rounding. A CPU runs it only in tests."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._say = policy.logprob_model.callback.on_message
        self._compile, self._capture = policy.logprob_model.compile_layers, False
        vocab_size = policy.model.config.get_text_config().vocab_size
        self._max_batch = min(_MAX_BATCH, 1 << (_MAX_LOGITS // vocab_size).bit_length() - 1)
        self._most_slots = 0
        self._empty_cache()

    def _empty_cache(self) -> None:
        # The next pool starts as large as the last, since growing means capturing graphs again.
        self._cache = PagedKVCache(self._policy.model, self._compile, self._most_slots)
        self._decoder = Decoder(self._policy.model, self._cache.pool, self._compile, self._capture)

    @torch.no_grad()
    def _sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int, budget: int
    ) -> list[SamplingResult]:
        stop_ids = self._policy.chat_tokenizer.stop_ids
        sequences = [SequenceState(each, temperature, max_tokens, stop_ids) for each in requests]
        for batch in pack_by_prefix([request.prompt for request in requests], budget, max_tokens):
            for start in range(0, len(batch), self._max_batch):
                chosen = [sequences[index] for index in batch[start : start + self._max_batch]]
                self._generate(chosen, temperature, max_tokens, budget)
        return [sequence.result(self.version) for sequence in sequences]

    def _generate(
        self, sequences: list[SequenceState], temperature: float, max_tokens: int, budget: int
    ) -> None:
        # A prompt's last token is left to the first step, so prefill needs no output layer.
        cache, prompts = self._cache, [sequence.request.prompt for sequence in sequences]
        prefixes = [prompt[:-1] for prompt in prompts]
        paths, own = cache.prepare(prefixes, max_tokens, budget, min(budget, _MAX_PREFILL_TOKENS))
        self._most_slots = max(self._most_slots, cache.pool.slots)
        tables = [np.append(cache.slots_of(path), own[at]) for at, path in enumerate(paths)]
        self._decoder.set_table(np.concatenate(tables))
        starts = np.cumsum([0, *map(len, tables)]).tolist()
        running, drawn = list(zip(sequences, starts, strict=False)), 0
        shifts = {each: position_shift(each.request.prompt) for each in sequences}
        while running:
            allowed = [sequence.allowed_tokens() for sequence, _ in running]
            has_grammar = any(each is not None for each in allowed)
            steps = 1 if has_grammar else min(MAX_STEPS, max_tokens - drawn)
            rows = [
                (
                    start,
                    len(each.request.prompt) - 1 + drawn,
                    (each.ids or each.request.prompt)[-1],
                    shifts[each],
                )
                for each, start in running
            ]
            uniforms = [sequence.upcoming_uniforms(steps) for sequence, _ in running]
            found = self._decoder.decode(np.array(rows), np.array(uniforms), temperature, allowed)
            for (sequence, _), ids, logprobs in zip(running, *found, strict=True):
                _append_until_stop(sequence, ids, logprobs)
            running, drawn = [each for each in running if not each[0].stop_reason], drawn + steps
        computed = ([each.request.prompt[-1], *each.ids[:-1]] for each in sequences)
        cache.commit(zip(paths, computed, own, strict=True))

    def check(self) -> str | None:
        """Compares itself with the trainer, and turns CUDA graphs on if they give the same result.

        Returns:
            None if it can be used, and otherwise the reason why not.
        """
        if self._compile and (reason := failure_of(self._compare_with_trainer)):
            self._compile = False
            self._say(f"Sampling runs uncompiled layers, which is slower, because {reason}.")
        if not self._compile and (reason := failure_of(self._compare_with_trainer)):
            return reason
        if self._policy.model.device.type == "cuda":
            self._capture = not (reason := failure_of(self._check_that_steps_never_wait))
            if reason := reason or failure_of(self._compare_with_trainer):
                self._capture = False
                self._say(f"Sampling does not use CUDA graphs, and is slower, because {reason}.")
        self.sleep()
        return None

    def _compare_with_trainer(self) -> str | None:
        self.sleep()
        prompts = [row.ids for row in probe_rows(self._policy.model)]
        requests = [SamplingRequest(prompt, seed) for seed, prompt in enumerate(prompts)]
        results = self.sample(requests, 1.0, 2 * MAX_STEPS)
        rows = [Row.of_turn(ids, each.ids) for ids, each in zip(prompts, results, strict=True)]
        with torch.no_grad():
            logp, _, mask = self._policy.logprob_model(rows)
        reported = logp.new_tensor([each for result in results for each in result.logprobs])
        return describe_gap(reported, logp[mask], self._policy.model)

    def _check_that_steps_never_wait(self) -> None:
        """A capture cannot wait for the GPU, and some experts do that from a certain batch size."""
        for size in (1, self._max_batch):
            self.sample([SamplingRequest((5, 6, 7), seed) for seed in range(size)], 1.0, 1)
        self._decoder.repeat_steps_without_waiting()


def _append_until_stop(sequence: SequenceState, ids: list[int], logprobs: list[float]) -> None:
    for token, logprob in zip(ids, logprobs, strict=True):
        if math.isnan(logprob):
            raise DivergedError("The model's logits are not finite: its weights have diverged.")
        sequence.append(token, logprob)
        if sequence.stop_reason:
            return
