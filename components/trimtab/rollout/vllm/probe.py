"""Checks that what the servers sample from is the trainer's policy."""

from trimtab.episodes import Ids, Row
from trimtab.errors import TrimtabError
from trimtab.policy.model import Policy
from trimtab.policy.scoring import rounding_error
from trimtab.rollout.vllm.fleet import Fleet

# Always the same, and longer than a block of the prefix cache, so that a stale cache would show.
_QUESTION = "Tell me what you see around you, and what you are going to do next. " * 12
_PROMPT_TOKENS = 160
_REPLY_TOKENS = 16
_SEEDS = range(4)
_TEMPERATURE = 1.3  # Not 1, at which a server that leaves it out of its log-probs would pass.


class Probe:
    def __init__(self, fleet: Fleet, policy: Policy, longest: int) -> None:
        self._fleet, self._policy = fleet, policy
        self._reply_tokens = min(_REPLY_TOKENS, longest // 2)
        question = policy.codec.encode_prompt([{"role": "user", "content": _QUESTION}])
        self._prompt: Ids = question[-min(_PROMPT_TOKENS, longest - self._reply_tokens) :]

    def has_diverged(self) -> bool:
        row = Row.of_turn(self._prompt[:1], self._prompt[1:])
        return not self._policy.scorer.score_all([row]).logp.isfinite().all()

    def gap(self) -> float:
        """The largest difference in log-probability, if it is within the limit."""
        scorer = self._policy.scorer
        replies = scorer.ranks.lead(self._sample)
        rows = [Row.of_turn(self._prompt, tuple(ids)) for _, ids, _ in replies]
        expected = scorer.score_all(rows, _TEMPERATURE).logp.tolist()
        gap, url = max(
            (abs(theirs - ours), url)
            for (url, _, reported), own in zip(replies, expected, strict=True)
            for theirs, ours in zip(reported, own, strict=False)
        )
        limit = self._fleet.settings.max_gap or rounding_error(self._policy.model)
        if not gap <= limit:
            raise TrimtabError(
                f"{url} is not sampling from the policy: its log-probs are off by {gap:.2g}, "
                f"and sampler.max_gap allows {limit:g}. Either the weights did not arrive, or it "
                "runs without --logprobs-mode processed_logprobs, or in another precision."
            )
        return float(gap)

    def _sample(self) -> list[tuple[str, list[int], list[float]]]:
        length, stops = self._reply_tokens, frozenset[int]()
        return [
            (client.url, *client.complete(self._prompt, seed, _TEMPERATURE, length, stops))
            for client in self._fleet.clients
            for seed in _SEEDS
        ]
