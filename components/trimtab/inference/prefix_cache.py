"""The model's states for every prefix that the sampler has seen under the current weights."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.episodes import Ids
from trimtab.errors import DivergedError
from trimtab.inference.base import Sampler, SamplingRequest, SamplingResult
from trimtab.inference.sampling import SequenceState, to_logprobs
from trimtab.models.kernels.tree_attention import run_tree
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import Branch, PrefixTree, pack_by_prefix


class PrefixKVCache:
    def __init__(self, model: PreTrainedModel, tokens_per_pass: int) -> None:
        self.tree = PrefixTree()
        self._model = model
        self._tokens_per_pass = tokens_per_pass
        self._states: dict[object, Tensor] = {}
        self._computed = 0

    def logits(self, nodes: Sequence[int]) -> Tensor:
        """The logits that follow each node. Runs the model on the nodes that are new to it."""
        for branches in _passes(self.tree.take_new(), self._tokens_per_pass):
            hidden = run_tree(self._model, branches, store=self)
            self.extend("hidden", hidden)
            self._computed += len(hidden)
        logits: Tensor = self._model.get_output_embeddings()(self._states["hidden"][list(nodes)])
        return logits

    def keep_only(self, sequences: Iterable[Ids]) -> None:
        """Forgets every node that is not on the way to one of these, and renumbers the rest."""
        tree, kept = PrefixTree(), list[int]()
        for ids in sequences:
            path = self.tree.find(ids)
            del path[bisect_left(path, self._computed) :]  # A guess may not have been run yet.
            tree.add(ids[: len(path)])
            for branch in tree.take_new():
                kept += path[branch.start :]
        for states in self._states.values():
            states[: len(kept)] = states[kept]
        self.tree, self._computed = tree, len(kept)

    def extend(self, name: object, values: Tensor) -> Tensor:
        end = self._computed + len(values)
        held = self._states.get(name, values[:0])
        if len(held) < end:
            roomier = values.new_empty((2 * end, *values.shape[1:]))
            roomier[: self._computed] = held[: self._computed]
            held = self._states[name] = roomier
        held[self._computed : end] = values
        return held


def _passes(branches: list[Branch], budget: int) -> Iterator[list[Branch]]:
    batch: list[Branch] = []
    spent = 0
    for branch in branches:
        if batch and spent + len(branch.tokens) > budget:
            yield batch
            batch, spent = [], 0
        batch.append(branch)
        spent += len(branch.tokens)
    if batch:
        yield batch


_LOGITS_AT_ONCE = 1 << 23


class NgramProposer:
    """Guesses how a reply goes on where nearly all replies have gone on alike, as in tags.

    A guess only gets the model run on those tokens early, in a pass that is due anyway. Every
    token is still drawn from the model, so a wrong guess costs time and changes nothing.
    """

    _MAX_GUESS = 16
    _MIN_SEEN = 4
    _MIN_SHARE = 0.9

    def __init__(self, stop_ids: frozenset[int]) -> None:
        self._stop_ids = stop_ids
        self._followers: defaultdict[Ids, Counter[int]] = defaultdict(Counter)

    def learn(self, reply: Ids, times: int) -> None:
        for at, token in enumerate(reply):
            self._followers[reply[max(at - 2, 0) : at]][token] += times

    def guess(self, reply: list[int], room: int) -> list[int]:
        context, guess = tuple(reply[-2:]), list[int]()
        while len(guess) < min(room, self._MAX_GUESS) and (seen := self._followers.get(context)):
            ((token, times),) = seen.most_common(1)
            if token in self._stop_ids or times < max(
                self._MIN_SEEN, self._MIN_SHARE * seen.total()
            ):
                break
            guess.append(token)
            context = (*context[-1:], token)
        return guess


class PrefixCacheSampler(Sampler):
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.update_weights(0)

    def update_weights(self, version: int) -> None:
        self.version = version
        self._proposer = NgramProposer(self._policy.chat_tokenizer.stop_ids)
        self._empty_cache()

    def sleep(self) -> None:
        self._empty_cache()

    def _empty_cache(self) -> None:
        self._cache = PrefixKVCache(self._policy.model, self._policy.compute.tokens_per_pass)
        self._forget_nodes()

    def _forget_nodes(self) -> None:
        self._prompts: dict[Ids, list[int]] = {}
        self._likeliest: dict[tuple[int, float], tuple[int, float]] = {}

    @torch.inference_mode()
    def sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int
    ) -> list[SamplingResult]:
        stop_ids, budget = self._policy.chat_tokenizer.stop_ids, self._policy.compute.cache_tokens
        replies = [
            SequenceState(request, temperature, max_tokens, stop_ids) for request in requests
        ]
        waves = pack_by_prefix([request.prompt for request in requests], budget, max_tokens)
        for wave in waves:
            if len(self._cache.tree) > budget:
                # Always the first: waves that took turns would each evict what the next one needs.
                self._cache.keep_only(requests[index].prompt for index in waves[0])
                self._forget_nodes()
            try:
                self._grow([replies[index] for index in wave], temperature, max_tokens)
            except DivergedError:
                self._empty_cache()  # It is half written.
                raise
        for ids, times in Counter(tuple(reply.ids) for reply in replies).items():
            self._proposer.learn(ids, times)
        return [reply.finish(self.version) for reply in replies]

    def _grow(self, replies: list[SequenceState], temperature: float, max_tokens: int) -> None:
        paths: dict[SequenceState, list[int]] = {reply: [] for reply in replies}
        while paths:
            waiting: defaultdict[int, list[SequenceState]] = defaultdict(list)
            for reply, path in paths.items():
                reply.take_forced()
                if reply.stop_reason:
                    continue
                path = paths[reply] = self._follow(reply, path, max_tokens)
                known = self._likeliest.get((path[-1], temperature))
                if not (known and reply.take_if_likeliest(*known)):
                    waiting[path[-1]].append(reply)
            self._draw(waiting, temperature)
            paths = {reply: path for reply, path in paths.items() if not reply.stop_reason}

    def _follow(self, reply: SequenceState, path: list[int], max_tokens: int) -> list[int]:
        """Extends the reply's path in the tree to its last token."""
        tree, prompt = self._cache.tree, reply.request.prompt
        size_before = len(tree)
        if not path:
            path = self._prompts[prompt] = self._prompts.get(prompt) or tree.add(prompt)
        path = tree.add(reply.ids[len(path) - len(prompt) :], path)
        if len(tree) > size_before and not reply.request.grammar:
            tree.add(self._proposer.guess(reply.ids, max_tokens - len(reply.ids) - 1), path)
        return path

    def _draw(self, waiting: dict[int, list[SequenceState]], temperature: float) -> None:
        words = self._policy.model.config.get_text_config().vocab_size
        nodes, size = list(waiting), max(64, _LOGITS_AT_ONCE // words)
        for start in range(0, len(nodes), size):
            chunk = nodes[start : start + size]
            logprobs = to_logprobs(self._cache.logits(chunk), temperature)
            for node, row in zip(chunk, logprobs, strict=True):
                token = int(row.argmax())
                self._likeliest[node, temperature] = token, float(row[token])
                for reply in waiting[node]:
                    reply.draw(row)
