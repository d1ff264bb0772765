"""How long the reasoning is, and whether it still depends on the prompt (RAGEN-2)."""

import math
import random
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.episodes import Ids, Row, Turn
from trimtab.markup import split_reasoning
from trimtab.policy.codec import ChatCodec
from trimtab.policy.scoring import Scorer


class Thought(NamedTuple):
    prompt: Ids
    opening: Ids
    ids: Ids
    """The sampled tokens between the tags."""


def thoughts_of(turns: Sequence[Turn], codec: ChatCodec) -> list[Thought]:
    """Those that are not empty."""
    return list(filter(None, (_thought(turn, codec) for turn in turns)))


def _thought(turn: Turn, codec: ChatCodec) -> Thought | None:
    tagged = split_reasoning(turn.reply)[0].removesuffix("</think>")
    before, tag, text = tagged.partition("<think>")
    if not turn.tokens or not text.strip():
        return None
    reply = turn.tokens.reply

    def characters(tokens: int) -> int:
        return len(codec.decode_reply(reply[:tokens]))

    start = bisect_left(range(len(reply)), len(before + tag), key=characters)
    end = bisect_right(range(len(reply) + 1), len(tagged), key=characters) - 1
    return Thought(turn.tokens.prompt, reply[:start], reply[start:end]) if end > start else None


def template_metrics(
    thoughts: Sequence[Thought], scorer: Scorer, prompts: int, samples: int, seed: int
) -> dict[str, float]:
    """Scores a sample of thoughts after each other's prompts. Nothing, with under two prompts."""
    by_prompt: defaultdict[Ids, list[Thought]] = defaultdict(list)
    for thought in thoughts:
        by_prompt[thought.prompt].append(thought)
    if len(by_prompt) < 2:
        return {}
    chosen = random.Random(seed).sample(list(by_prompt), min(prompts, len(by_prompt)))
    each = max(1, samples // len(chosen))
    texts = [(own, text) for own, prompt in enumerate(chosen) for text in by_prompt[prompt][:each]]
    rows = [Row.of_turn(prompt + text.opening, text.ids) for _, text in texts for prompt in chosen]
    return mutual_information(
        scorer.score_all(rows).logp.sum(1).view(len(texts), -1).double().cpu(),
        torch.tensor([len(text.ids) for _, text in texts]),
        torch.tensor([own for own, _ in texts]),
    )


def mutual_information(logp_sums: Tensor, lengths: Tensor, own_prompt: Tensor) -> dict[str, float]:
    """`logp_sums` is [texts, prompts]. Near 0, the reasoning is a template."""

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
