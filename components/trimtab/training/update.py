"""One iteration's learning: from kept groups to rows, and from rows to optimiser steps."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trimtab.algorithms.advantages import group_advantages
from trimtab.algorithms.aggregation import Totals
from trimtab.algorithms.losses import LossInputs, kl_estimate
from trimtab.algorithms.objective import objective
from trimtab.episodes import Group, Row, turns_of
from trimtab.policy.scoring import Scorer, Scores
from trimtab.rollout.settings import RolloutSettings
from trimtab.stability.diagnostics import mean
from trimtab.training.engine import Engine
from trimtab.training.settings import RlSettings
from trimtab.training.shuffling import shuffled_batches


@dataclass(frozen=True)
class Experience:
    """The rows of an iteration, with all that stays fixed while they are trained on."""

    rows: list[Row]
    advantages: Tensor
    """[rows]."""
    old: Scores
    ref_logp: Tensor
    sampler_logp: Tensor
    """The log-probabilities that the sampler reported, row after row."""

    def metrics(self) -> dict[str, float]:
        logp, entropy, mask = self.old
        return {
            "entropy": entropy[mask].mean().item(),
            "kl_reference": kl_estimate(logp, self.ref_logp, mask, "k3")[mask].mean().item(),
            "sampler_gap": (logp[mask].cpu() - self.sampler_logp).abs().max().item(),
            "rows": len(self.rows),
        }


def prepare(
    groups: Sequence[Group],
    policy: Scorer,
    reference: Scorer,
    settings: RlSettings,
    temperature: float,
) -> Experience | None:
    """One row per turn, made of the ids that were sampled. None if there is no turn to train on."""
    trained = [
        (turn.tokens, advantage)
        for group in groups
        for turn, advantage in zip(
            turns_of(group.episodes),
            group_advantages(group.episodes, settings.advantage),
            strict=True,
        )
        if turn.train and turn.tokens
    ]
    if not trained:
        return None
    rows = [Row.of_turn(tokens.prompt, tokens.reply) for tokens, _ in trained]
    old = policy.score_all(rows, temperature)
    return Experience(
        rows=rows,
        advantages=old.logp.new_tensor([advantage for _, advantage in trained]),
        old=old,
        ref_logp=reference.score_all(rows, temperature).logp,
        sampler_logp=torch.tensor([logp for tokens, _ in trained for logp in tokens.logprobs]),
    )


def update(
    engine: Engine, experience: Experience, settings: RlSettings, limits: RolloutSettings, seed: int
) -> dict[str, float]:
    """One pass over the rows, with one optimiser step per mini-batch."""
    sums: Counter[str] = Counter()
    norms: list[float] = []
    staleness: list[int] = []
    for minibatch in shuffled_batches(len(experience.rows), settings.minibatch_rows, seed):
        measured = accumulate(engine, experience, minibatch, settings, limits)
        norm = engine.step(settings.learning_rate)
        if math.isfinite(norm):
            staleness += [len(norms)] * len(minibatch)
            norms.append(norm)
            sums.update(measured)
        else:
            sums.update(skipped_steps=1, skipped_tokens=measured["tokens"])
    tokens = max(sums["tokens"], 1)
    return {
        "loss": sums["loss"] / max(len(norms), 1),
        "grad_norm": mean(norms),
        "grad_norm_max": max(norms, default=0.0),
        "kl_old": sums["kl_old"] / tokens,
        "clip_fraction": sums["clipped"] / tokens,
        "optimizer_steps": len(norms),
        "skipped_steps": sums["skipped_steps"],
        "staleness_mean": mean(staleness),
        "staleness_max": max(staleness, default=0),
        "tokens_trained": sums["tokens"],
        "tokens_dropped_nonfinite": sums["skipped_tokens"],
    }


def accumulate(
    engine: Engine,
    experience: Experience,
    minibatch: list[int],
    settings: RlSettings,
    limits: RolloutSettings,
) -> Counter[str]:
    """Leaves the mini-batch's gradient in the engine, and gives sums over its tokens."""
    totals = Totals.of(experience.old.mask[minibatch], limits.max_reply_tokens)
    sums: Counter[str] = Counter(tokens=totals.tokens)
    for places in engine.scorer.micro_batches([experience.rows[index] for index in minibatch]):
        batch = [minibatch[place] for place in places]
        now = engine.forward([experience.rows[index] for index in batch], limits.temperature)
        width = now.mask.shape[1]
        advantages = experience.advantages[batch, None].expand(-1, width)
        inputs = LossInputs(now.logp, experience.old.logp[batch, :width], advantages, now.mask)
        terms = objective(inputs, experience.ref_logp[batch, :width], now.entropy, settings, totals)
        engine.backward(terms.loss)
        sums.update(
            loss=terms.loss.item(),
            kl_old=-inputs.log_ratio.sum().item(),
            clipped=terms.clipped.sum().item(),
        )
    return sums
