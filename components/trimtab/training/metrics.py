"""The metrics of an RL iteration. Their names are a stored format, listed in docs/methods.md."""

import math
import random
import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trimtab.algorithms.filters import RolloutBatch, is_flat
from trimtab.algorithms.losses import LossInputs, kl_estimate, row_means
from trimtab.algorithms.settings import FLAT_TOLERANCE, AdvantageSettings
from trimtab.chat.markup import split_reasoning
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.episodes import (
    Episode,
    Group,
    Ids,
    Row,
    StopReason,
    Turn,
    episodes_of,
    mean,
    reward_parts,
    turns_of,
    valid_share,
)
from trimtab.models.logprobs import LogprobModel
from trimtab.training.state import Record

_FIRST_ITERATIONS = 10
_PEER_WINDOW, _MIN_PEER_SHARE = 3, 0.05


def rollout_metrics(groups: Sequence[Group], tolerance: float = FLAT_TOLERANCE) -> dict[str, float]:
    """Summarises episodes. Pass every sampled group, since the filter biases the kept ones."""
    episodes = episodes_of(groups)
    turns = turns_of(episodes)
    errors = sum(len(group.errors) for group in groups)
    return {
        "success": mean(episode.success for episode in episodes),
        "reward": mean(episode.total_reward for episode in episodes),
        "reward_std": mean(
            float(np.std(group.returns, ddof=1)) for group in groups if len(group.episodes) > 1
        ),
        "valid_format": valid_share(episodes),
        "turns": mean(len(episode.turns) for episode in episodes),
        "reply_tokens": mean(len(turn.tokens.reply) for turn in turns if turn.tokens),
        "top_action_share": _top_action_share(turns),
        "flat_share": mean(is_flat(group, tolerance) for group in groups),
        **_peer_shares(groups),
        "reply_limit_share": mean(turn.stop_reason is StopReason.REPLY_LIMIT for turn in turns),
        "turn_limit_share": mean(each.stop_reason is StopReason.TURN_LIMIT for each in episodes),
        "prompt_limit_share": mean(
            each.stop_reason is StopReason.PROMPT_LIMIT for each in episodes
        ),
        "void_share": mean(each.stop_reason is StopReason.VOID for each in episodes),
        "diverged_share": mean(each.stop_reason is StopReason.DIVERGED for each in episodes),
        "error_share": errors / (errors + len(episodes)),
        "score": mean(episode.score for episode in episodes),
        **{f"reward/{name}": value for name, value in reward_parts(episodes).items()},
    }


def _top_action_share(turns: Sequence[Turn]) -> float:
    """Returns the most common action's share. A tool's calls are one action, whatever they pass."""
    counts = Counter(
        action.partition(', "arguments": ')[0] if turn.tools else action
        for turn in turns
        for action in turn.actions
    )
    return max(counts.values(), default=0) / max(counts.total(), 1)


def _peer_shares(groups: Sequence[Group]) -> dict[str, float]:
    """Measures how many turns have a peer: another turn of their group at the same state.

    Only those get a step advantage. First turns always have peers, so `peer_share` leaves them out.
    """
    first, later = list[bool](), list[bool]()
    for group in groups:
        visits = Counter(turn.state_key for turn in turns_of(group.episodes))
        for episode in group.episodes:
            has_peer = [visits[turn.state_key] > 1 for turn in episode.turns]
            first += has_peer[:1]
            later += has_peer[1:]
    return {"revisited_share": mean(first + later)} | ({"peer_share": mean(later)} if later else {})


def few_peers_warning(records: Sequence[Record], settings: AdvantageSettings) -> str | None:
    """Returns a warning at the first iteration that shows the step advantage to have no peers."""
    uses_steps = settings.name in settings.read_by["omega"] and settings.omega
    if not uses_steps or settings.similarity is not None or "peer_share" not in records[-1]:
        return None
    shares = [record["peer_share"] for record in records if "peer_share" in record]
    ends = range(_PEER_WINDOW, len(shares) + 1)
    low = (end for end in ends if mean(shares[end - _PEER_WINDOW : end]) < _MIN_PEER_SHARE)
    if next(low, None) != len(shares):
        return None
    return (
        f"Iteration {records[-1]['iteration']}: Only {mean(shares[-_PEER_WINDOW:]):.0%} of the "
        "turns after an episode's first share their state with another turn of their group, so "
        f"the step advantage of {settings.name} has almost nothing to compare. If states do "
        "recur, return them from the environment's identify_state(). For an unchanged agent, "
        "keep times and random ids out of its prompts. Otherwise, set rl.advantage.name to grpo."
    )


def echo_trap_signs(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Compares the last record with earlier ones, for RAGEN's signs of the Echo Trap."""
    *earlier, now = records
    signs = {}
    for name in ("reward_std", "grad_norm"):
        at_first = mean(record[name] for record in records[:_FIRST_ITERATIONS] if name in record)
        if at_first and name in now:
            signs[f"{name}_vs_start"] = now[name] / at_first
    if earlier and "entropy" in earlier[-1] and "entropy" in now:
        signs["entropy_change"] = now["entropy"] - earlier[-1]["entropy"]
    return signs


def env_steps(groups: Sequence[Group]) -> int:
    """Counts the actions, at least one per turn. Episodes that failed with an error count too."""
    return sum(max(len(turn.actions), 1) for turn in turns_of(_all_episodes(groups)))


def token_accounting(batch: RolloutBatch, stale: list[Group], tolerance: float) -> Record:
    """Counts the groups and tokens that were sampled, and those dropped before the update."""
    flat = [group for group in batch.dropped if is_flat(group, tolerance)]
    surplus = [group for group in batch.dropped if not is_flat(group, tolerance)]
    kept, padded = episodes_of(batch.kept), sum(is_flat(group, tolerance) for group in batch.kept)
    failed = [episode for group in batch.sampled for episode in group.errors]
    others = [each for each in kept if each.stop_reason is not StopReason.VOID]
    tokens = {
        "tokens_sampled": _all_episodes(batch.sampled + stale),
        "tokens_dropped_stale": _all_episodes(stale),
        "tokens_dropped_flat": episodes_of(flat),
        "tokens_dropped_surplus": episodes_of(surplus),
        "tokens_dropped_error": failed,
        "tokens_dropped_void": [each for each in kept if each.stop_reason is StopReason.VOID],
    }
    return {
        "rounds": batch.rounds,
        "groups_sampled": len(batch.sampled),
        "groups_kept": len(batch.kept) - padded,
        "groups_padded": padded,
        "groups_stale": len(stale),
        **{name: sum(each.sampled_tokens for each in which) for name, which in tokens.items()},
        "tokens_dropped_unused": sum(
            len(turn.tokens.reply) for turn in turns_of(others) if turn.tokens and not turn.train
        ),
    }


def policy_lags(batch: RolloutBatch, version: int, bound: int) -> Record:
    """Measures staleness: by how many versions the kept turns are behind the current policy."""
    versions = (turn.policy_version for turn in turns_of(episodes_of(batch.kept)))
    lags = Counter(version - each for each in versions if each is not None)
    if not (bound and lags):
        return {}
    return {
        "policy_lag_mean": sum(lags.elements()) / lags.total(),
        "policy_lag_max": max(lags),
        **{f"policy_lag/{lag}": lags[lag] / lags.total() for lag in range(bound + 1)},
    }


def _all_episodes(groups: Sequence[Group]) -> list[Episode]:
    return [each for group in groups for each in (*group.episodes, *group.errors)]


_LOW_RATIO, _HIGH_RATIO = 0.8, 1.2
_BUCKETS = [
    f"kl_share/{sign}_{ratio}_{entropy}"
    for sign, ratio, entropy in product(("neg", "pos"), ("fell", "rose"), ("sure", "unsure"))
]


@dataclass(frozen=True)
class RatioStats:
    """Counts out-of-range ratios, and splits the KL by advantage, ratio and entropy.

    The fields are sums, so the statistics of micro-batches can be added.
    """

    tokens: int = 0
    too_low: int = 0
    too_high: int = 0
    kl_by_bucket: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(_BUCKETS)))

    @staticmethod
    @torch.no_grad()
    def sums(inputs: LossInputs, high_entropy: float) -> Tensor:
        """Measures a micro-batch, and returns the fields as one float64 vector on its device.

        A row is `unsure` if its mean entropy exceeds `high_entropy`.
        """
        ref_logp, entropy = inputs.ref_logp, inputs.entropy
        assert entropy is not None
        mask, ratio, advantages = inputs.mask, inputs.ratio, inputs.advantages
        bucket = (
            4 * (row_means(advantages, mask) > 0)
            + 2 * (row_means(inputs.log_ratio, mask) > 0)
            + (row_means(entropy, mask) > high_entropy)
        )
        by_bucket = ratio.new_zeros(len(_BUCKETS), dtype=torch.float64)
        if ref_logp is not None:
            kl = row_means(kl_estimate(inputs.logp, ref_logp, mask, "k3"), mask)
            by_bucket.index_add_(0, bucket.flatten(), kl.flatten().double())
        too_low = mask & (advantages < 0) & (ratio < _LOW_RATIO)
        too_high = mask & (advantages > 0) & (ratio > _HIGH_RATIO)
        return torch.cat([torch.stack([mask, too_low, too_high]).sum((1, 2)).double(), by_bucket])

    @classmethod
    def from_sums(cls, sums: Sequence[float]) -> Self:
        """Reads the result of `sums`, or the total of several."""
        tokens, too_low, too_high, *by_bucket = sums
        return cls(int(tokens), int(too_low), int(too_high), np.array(by_bucket))

    def __add__(self, other: "RatioStats") -> "RatioStats":
        return RatioStats(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def metrics(self) -> dict[str, float]:
        shares = self.kl_by_bucket / (self.kl_by_bucket.sum() or 1.0)
        return {
            "out_of_bounds_low": self.too_low / max(self.tokens, 1),
            "out_of_bounds_high": self.too_high / max(self.tokens, 1),
            **dict(zip(_BUCKETS, shares.tolist(), strict=True)),
        }


class ReasoningSpan(NamedTuple):
    """Holds the reasoning of one turn, with the tokens that came before it."""

    prompt: Ids
    opening: Ids
    """The reply's tokens up to and including the opening think tag."""
    ids: Ids
    """The sampled tokens between the tags."""


def extract_reasoning(turns: Sequence[Turn], chat_tokenizer: ChatTokenizer) -> list[ReasoningSpan]:
    """Returns the reasoning of each turn that has any."""
    return list(filter(None, (_reasoning_span(turn, chat_tokenizer) for turn in turns)))


def _reasoning_span(turn: Turn, chat_tokenizer: ChatTokenizer) -> ReasoningSpan | None:
    tagged = split_reasoning(turn.reply)[0].removesuffix("</think>")
    before, tag, text = tagged.partition("<think>")
    if not turn.tokens or not text.strip():
        return None
    reply = turn.tokens.reply

    def characters(tokens: int) -> int:
        return len(chat_tokenizer.decode_reply(reply[:tokens]))

    start = bisect_left(range(len(reply)), len(before + tag), key=characters)
    end = bisect_right(range(len(reply) + 1), len(tagged), key=characters) - 1
    return (
        ReasoningSpan(turn.tokens.prompt, reply[:start], reply[start:end]) if end > start else None
    )


def template_metrics(
    spans: Sequence[ReasoningSpan],
    logprob_model: LogprobModel,
    prompts: int,
    samples: int,
    seed: int,
) -> dict[str, float]:
    """Tests whether the reasoning depends on its prompt, or has become a template.

    It computes the log-probability of up to `samples` spans after each of `prompts` prompts.
    With fewer than two distinct prompts it returns no metrics.
    """
    by_prompt: defaultdict[Ids, list[ReasoningSpan]] = defaultdict(list)
    for span in spans:
        by_prompt[span.prompt].append(span)
    if len(by_prompt) < 2:
        return {}
    chosen = random.Random(seed).sample(list(by_prompt), min(prompts, len(by_prompt)))
    per_prompt = max(1, samples // len(chosen))
    texts = [
        (own, text) for own, prompt in enumerate(chosen) for text in by_prompt[prompt][:per_prompt]
    ]
    rows = [Row.of_turn(prompt + text.opening, text.ids) for _, text in texts for prompt in chosen]
    return mutual_information(
        logprob_model.compute_logprobs(rows).logp.sum(1).view(len(texts), -1).double().cpu(),
        torch.tensor([len(text.ids) for _, text in texts]),
        torch.tensor([own for own, _ in texts]),
    )


def mutual_information(logp_sums: Tensor, lengths: Tensor, own_prompt: Tensor) -> dict[str, float]:
    """Estimates the mutual information between prompts and reasoning, as RAGEN-2 does.

    Args:
        logp_sums: The log-probability of each text after each prompt, [texts, prompts].
        lengths: The number of tokens in each text, [texts].
        own_prompt: The index of the prompt that each text was sampled from, [texts].
    """

    def own(scores: Tensor) -> Tensor:
        return scores.gather(1, own_prompt[:, None]).squeeze(1)

    def information(scores: Tensor) -> float:
        return (own(scores) - scores.logsumexp(1)).mean().item() + math.log(scores.shape[1])

    per_token = logp_sums / lengths[:, None]
    return {
        "mi": information(per_token),
        "mi_seq": information(logp_sums),
        "conditional_entropy": -own(per_token).mean().item(),
        "retrieval_accuracy": (per_token.argmax(1) == own_prompt).double().mean().item(),
    }


@contextmanager
def timed(record: Record, phase: str) -> Iterator[None]:
    """Adds the block's duration to the record's `seconds_PHASE`."""
    started, key = time.perf_counter(), f"seconds_{phase}"
    yield
    record[key] = record.get(key, 0.0) + time.perf_counter() - started
