"""Samples on a prefix tree: prompts and replies that agree so far are computed once."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from trimtab.episodes import Ids
from trimtab.errors import DivergedError
from trimtab.policy.model import Policy
from trimtab.policy.tree import pack_by_prefix
from trimtab.rollout.drawing import GrowingReply, to_logprobs
from trimtab.rollout.sampler import Request, Sample, Sampler
from trimtab.rollout.tree_cache import TreeCache

_LOGITS_AT_ONCE = 1 << 23


class Habits:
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


class TreeSampler(Sampler):
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.sync(0)

    def sync(self, version: int) -> None:
        self.version = version
        self._habits = Habits(self._policy.codec.stop_ids)
        self._empty_cache()

    def rest(self) -> None:
        self._empty_cache()

    def _empty_cache(self) -> None:
        self._cache = TreeCache(self._policy.model, self._policy.compute.tokens_per_pass)
        self._forget_nodes()

    def _forget_nodes(self) -> None:
        self._prompts: dict[Ids, list[int]] = {}
        self._likeliest: dict[tuple[int, float], tuple[int, float]] = {}

    @torch.inference_mode()
    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Sample]:
        stop_ids, budget = self._policy.codec.stop_ids, self._policy.compute.cache_tokens
        replies = [GrowingReply(request, temperature, max_tokens, stop_ids) for request in requests]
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
            self._habits.learn(ids, times)
        return [reply.finish(self.version) for reply in replies]

    def _grow(self, replies: list[GrowingReply], temperature: float, max_tokens: int) -> None:
        paths: dict[GrowingReply, list[int]] = {reply: [] for reply in replies}
        while paths:
            waiting: defaultdict[int, list[GrowingReply]] = defaultdict(list)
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

    def _follow(self, reply: GrowingReply, path: list[int], max_tokens: int) -> list[int]:
        """Extends the reply's path in the tree to its last token."""
        tree, prompt = self._cache.tree, reply.request.prompt
        size_before = len(tree)
        if not path:
            path = self._prompts[prompt] = self._prompts.get(prompt) or tree.add(prompt)
        path = tree.add(reply.ids[len(path) - len(prompt) :], path)
        if len(tree) > size_before and not reply.request.grammar:
            tree.add(self._habits.guess(reply.ids, max_tokens - len(reply.ids) - 1), path)
        return path

    def _draw(self, waiting: dict[int, list[GrowingReply]], temperature: float) -> None:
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
