"""One iteration's learning: from kept groups to rows, and from rows to optimiser steps."""

import math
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


@dataclass
class Tally:
    """Sums over one mini-batch."""

    rows: int
    tokens: int
    loss: float = 0.0
    kl_old: float = 0.0
    clipped: int = 0
    grad_norm: float = math.nan


def update(
    engine: Engine, experience: Experience, settings: RlSettings, limits: RolloutSettings, seed: int
) -> dict[str, float]:
    """One pass over the rows, with one optimiser step per mini-batch."""
    taken: list[Tally] = []
    skipped: list[Tally] = []
    for minibatch in shuffled_batches(len(experience.rows), settings.minibatch_rows, seed):
        tally = accumulate(engine, experience, minibatch, settings, limits)
        tally.grad_norm = engine.step(settings.learning_rate)
        (taken if math.isfinite(tally.grad_norm) else skipped).append(tally)
    tokens = sum(step.tokens for step in taken)
    return {
        "loss": mean(step.loss for step in taken),
        "grad_norm": mean(step.grad_norm for step in taken),
        "grad_norm_max": max((step.grad_norm for step in taken), default=0.0),
        "kl_old": sum(step.kl_old for step in taken) / max(tokens, 1),
        "clip_fraction": sum(step.clipped for step in taken) / max(tokens, 1),
        "optimizer_steps": len(taken),
        "skipped_steps": len(skipped),
        # The nth step trains on rows that are n steps old.
        "staleness_mean": mean(age for age, step in enumerate(taken) for _ in range(step.rows)),
        "staleness_max": max(len(taken) - 1, 0),
        "tokens_trained": tokens,
        "tokens_dropped_nonfinite": sum(step.tokens for step in skipped),
    }


def accumulate(
    engine: Engine,
    experience: Experience,
    minibatch: list[int],
    settings: RlSettings,
    limits: RolloutSettings,
) -> Tally:
    """Leaves the mini-batch's gradient in the engine."""
    totals = Totals.of(experience.old.mask[minibatch], limits.max_reply_tokens)
    tally = Tally(totals.rows, totals.tokens)
    for places in engine.scorer.micro_batches([experience.rows[index] for index in minibatch]):
        batch = [minibatch[place] for place in places]
        now = engine.forward([experience.rows[index] for index in batch], limits.temperature)
        width = now.mask.shape[1]
        advantages = experience.advantages[batch, None].expand(-1, width)
        inputs = LossInputs(now.logp, experience.old.logp[batch, :width], advantages, now.mask)
        terms = objective(inputs, experience.ref_logp[batch, :width], now.entropy, settings, totals)
        engine.backward(terms.loss)
        tally.loss += terms.loss.item()
        tally.kl_old -= inputs.log_ratio.sum().item()
        tally.clipped += int(terms.clipped.sum())
    return tally
