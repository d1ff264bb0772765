"""Turns groups of episodes into a training batch: token ids, old log-probs and advantages.

A sequence is one row of the loss: a turn or, with `unit: trajectory`, all the turns of an episode.
Each turn's log-probs are computed after the exact prompt that it was sampled from, and a sequence's
turns are then concatenated. Where turns extend each other, the prefix tree computes them once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from trimtab.algorithms import gae
from trimtab.algorithms.advantages import Values, batch_advantages
from trimtab.algorithms.losses import (
    bounded_ratio,
    importance_weights,
    kl_estimate,
    masked,
    row_means,
)
from trimtab.algorithms.settings import AdvantageSettings, CorrectionSettings
from trimtab.episodes import Episode, Group, Row, Turn, episodes_of, turns_of
from trimtab.models.devices import to_device
from trimtab.models.logprobs import LogprobModel, LogprobProvider, TokenLogprobs, mask_of, pad_rows
from trimtab.models.prefix_tree import partition_micro_batches, prefix_packer
from trimtab.training.replay import ReplayedEpisode
from trimtab.training.settings import RLSettings

OldSource = Literal["trainer", "update", "sampler"]
"""A forward pass of its own, the update's only forward pass, or what the sampler reported."""


@dataclass(frozen=True)
class Sequences:
    """Holds the token ids of a batch."""

    turns: list[list[Row]]
    """For each sequence, one `Row` per turn."""

    def __len__(self) -> int:
        return len(self.turns)

    def select(self, indices: Sequence[int]) -> "Sequences":
        return Sequences([self.turns[index] for index in indices])

    @property
    def rows(self) -> list[Row]:
        return [row for unit in self.turns for row in unit]

    def logprobs(
        self, forward: Callable[[Sequence[Row], float], TokenLogprobs], temperature: float
    ) -> TokenLogprobs:
        """Runs `forward` on every turn, and joins the results into [sequences, tokens]."""
        result = forward(rows := self.rows, temperature)
        if len(rows) == len(self):
            return result
        trained = np.flatnonzero(mask_of([sum(row.mask) for row in rows]))
        index = to_device(trained, result.mask.device)
        logp, entropy = (each.flatten().index_select(0, index) for each in result[:2])
        return pad_rows(logp, entropy, self._counts)

    def turn_ends(self) -> Tensor:
        """Returns a mask, [sequences, tokens], that is true on each turn's last trained token."""
        ends = torch.zeros_like(self.mask(torch.device("cpu")))
        for index, unit in enumerate(self.turns):
            ends[index, torch.tensor([sum(row.mask) for row in unit]).cumsum(0) - 1] = True
        return ends

    def micro_batches(self, logprob_model: LogprobModel) -> list[list[int]]:
        """Returns the sequence indices of this rank's micro-batches. Some may be empty.

        No sequence is split, since a loss may take the mean over it.
        """
        if len(rows := self.rows) == len(self):
            return logprob_model.micro_batches(rows)
        units = [[row.ids for row in unit] for unit in self.turns]
        pack, ranks = prefix_packer(units, shares=logprob_model.use_tree), logprob_model.ranks
        return partition_micro_batches(pack, logprob_model.tokens_per_pass, ranks.size)[ranks.rank]

    def mask(self, device: torch.device) -> Tensor:
        """Returns a mask, [sequences, tokens], that is true on trained tokens, not on padding."""
        return to_device(mask_of(self._counts), device)

    @property
    def _counts(self) -> list[int]:
        return [sum(sum(row.mask) for row in unit) for unit in self.turns]


@dataclass(frozen=True)
class TrainingBatch:
    """Holds all that stays fixed during one update. Every tensor is [sequences, tokens]."""

    sequences: Sequences
    group_sizes: list[int]
    """How many consecutive sequences each group has."""
    advantages: Tensor
    old: TokenLogprobs
    """The policy's log-probabilities and entropies before the update, and the padding mask."""
    ref_logp: Tensor | None
    """The reference model's log-probabilities, if the run has a reference model."""
    sampler_logp: Tensor
    """The log-probabilities that the sampler reported."""
    weights: Tensor | None = None
    """The importance weights, if the sampler differed from `old` by more than rounding."""
    values: Tensor | None = None
    """The critic's values before the update."""
    targets: Tensor | None = None
    """The returns that the critic is trained to predict."""
    old_source: OldSource = "trainer"
    """Where `old.logp` comes from. Unless it is `trainer`, the update fills in `old.entropy`."""
    late_correction: CorrectionSettings | None = None
    """Is set if there are importance weights, but only the update will find `old.logp`."""
    replayed: int = 0
    """How many of the last sequences come from the replay buffer."""

    @property
    def new_rows(self) -> int:
        """The number of sequences that this iteration sampled. They come first."""
        return len(self.sequences) - self.replayed

    def importance_weights(self, index: tuple[Tensor | slice, slice]) -> Tensor | None:
        """Returns the importance weights of these rows and tokens, if there are any."""
        if self.late_correction:
            log_ratio = self.old.logp[index] - self.sampler_logp[index]
            return bounded_ratio(log_ratio, self.late_correction)
        return None if self.weights is None else self.weights[index]

    def metrics(self) -> dict[str, float]:
        """Returns the entropy, the KL to the reference and the gap to the sampler, of new rows."""
        if not self.new_rows:
            return {}
        logp, entropy, mask = self.old
        mask = mask.clone()
        mask[self.new_rows :] = False
        metrics = {"entropy": entropy[mask].mean().item()}
        if self.ref_logp is not None:
            divergence = kl_estimate(logp, self.ref_logp, mask, "k3")
            metrics["kl_reference"] = divergence[mask].mean().item()
        if self.old_source != "sampler":
            gaps = (logp - self.sampler_logp)[mask].abs()
            metrics |= {"sampler_gap": gaps.max().item(), "sampler_gap_mean": gaps.mean().item()}
        metrics["rows"] = self.new_rows
        if (weights := self.importance_weights(np.s_[:, :])) is not None:
            is_bounded = weights != (logp - self.sampler_logp).exp()
            metrics["correction_bounded"] = is_bounded[mask].float().mean().item()
        if self.values is not None and self.targets is not None:
            variance = self.targets[mask].var(correction=0).item()
            residual = (self.targets - self.values)[mask].var(correction=0).item()
            metrics["value_explained_variance"] = 1 - residual / variance if variance else 0.0
        return metrics


def build_training_batch(
    groups: Sequence[Group],
    policy: LogprobModel,
    reference: LogprobProvider | None,
    settings: RLSettings,
    temperature: float,
    critic: LogprobProvider | None = None,
    baseline: float = 0.0,
    is_on_policy: bool = False,
    replayed: Sequence[ReplayedEpisode] = (),
) -> TrainingBatch | None:
    """Computes the old and reference log-probabilities and the advantages of the sampled tokens.

    Args:
        groups: The groups that the filter kept.
        policy: The policy, before this iteration's update.
        reference: The frozen model of the KL term and of the metric `kl_reference`.
        settings: The method.
        temperature: The sampling temperature, which also scales the logits here.
        critic: The value model, for the GAE estimators.
        baseline: The running mean score, which `advantage.critic_share` blends with the values.
        is_on_policy: Whether exactly these weights sampled the tokens, so that they need no
            importance weights.
        replayed: Episodes of earlier policies. Their turns become the last sequences.

    Returns:
        The batch, or None if there is no turn to train on.
    """
    by_group = [_units_of(group, settings.unit) for group in groups]
    units = list(chain.from_iterable(by_group))
    tokens = [[turn.tokens for turn in unit if turn.tokens] for unit in units]
    tokens += [[turn] for episode in replayed for turn in episode]
    if not tokens:
        return None
    is_on_policy = is_on_policy and not replayed
    sequences = Sequences(
        [[Row.of_turn(each.prompt, each.reply) for each in unit] for unit in tokens]
    )
    if reference is None:
        ref_logp, mask = None, sequences.mask(policy.model.device)
    else:
        ref_logp, _, mask = sequences.logprobs(reference.compute_logprobs, temperature)
    zeros = torch.zeros_like(mask, dtype=torch.float32)
    reported = (each.logprobs or [np.nan] * len(each.reply) for unit in tokens for each in unit)
    sampler_logp = zeros.masked_scatter(mask, zeros.new_tensor([*chain.from_iterable(reported)]))
    # In bf16 the sampler always differs, so no pass is needed to learn whether it does.
    is_gap_known = is_on_policy or policy.model.dtype == torch.bfloat16
    old_source = _old_source(settings, len(sequences), is_gap_known)
    is_late = old_source == "update" and not is_on_policy and settings.correction.name != "none"
    if old_source == "trainer":
        old = sequences.logprobs(policy.compute_logprobs, temperature)
        # No sampler wrote the expert's turns, so they get an importance weight of 1.
        sampler_logp = torch.where(sampler_logp.isnan(), old.logp, sampler_logp)
    else:
        old = TokenLogprobs(sampler_logp.clone(), zeros, mask)
    batch = TrainingBatch(
        sequences=sequences,
        group_sizes=[*map(len, by_group), *map(len, replayed)],
        advantages=torch.zeros_like(old.logp),
        old=old,
        old_source=old_source,
        ref_logp=ref_logp,
        sampler_logp=sampler_logp,
        weights=importance_weights(old.logp - sampler_logp, settings.correction),
        late_correction=settings.correction if is_late else None,
        replayed=len(tokens) - len(units),
    )
    kl, kl_penalties = settings.kl, torch.zeros(mask.shape, dtype=torch.float64)
    if ref_logp is not None and kl.placement == "reward":
        kl_penalties = kl_estimate(old.logp, ref_logp, mask, kl.estimator).double().cpu() * kl.coef
    if critic:
        values = sequences.logprobs(critic.compute_logprobs, 1.0).logp
        batch = _add_gae_advantages(
            batch, units, values, kl_penalties, settings.advantage, baseline
        )
    else:
        entropies = row_means(old.entropy, mask)
        new = _group_advantages(groups, units, entropies, kl_penalties, settings.advantage)
        by_row = zeros.new_tensor(new + [settings.replay.advantage] * batch.replayed)
        batch = replace(batch, advantages=by_row[:, None].expand_as(zeros))
    bounds = settings.advantage.clip
    batch = replace(batch, advantages=batch.advantages.clamp(*bounds)) if bounds else batch
    if replayed and settings.max_reply_prob:
        batch = _skip_certain_replayed(batch, settings.max_reply_prob)
    return batch if len(batch.sequences) else None


def _skip_certain_replayed(batch: TrainingBatch, max_prob: float) -> TrainingBatch:
    """Removes the replayed turns whose reply now has a probability above `max_prob`."""
    is_kept = (masked(batch.old.logp, batch.old.mask).sum(1).exp() <= max_prob).cpu().numpy()
    is_kept[: batch.new_rows] = True
    rows = np.flatnonzero(is_kept).tolist()
    by_group = np.split(is_kept, np.cumsum(batch.group_sizes)[:-1])
    return replace(
        batch,
        sequences=batch.sequences.select(rows),
        group_sizes=[int(each.sum()) for each in by_group],
        advantages=batch.advantages[rows],
        old=TokenLogprobs(*(each[rows] for each in batch.old)),
        ref_logp=None if batch.ref_logp is None else batch.ref_logp[rows],
        sampler_logp=batch.sampler_logp[rows],
        weights=None if batch.weights is None else batch.weights[rows],
        replayed=len(rows) - batch.new_rows,
    )


def with_advantages(groups: Sequence[Group], batch: TrainingBatch) -> list[Group]:
    """Returns the groups that a batch was built from, with each trained turn's mean advantage."""
    by_token = batch.advantages.double().cpu()[batch.old.mask.cpu()]
    by_turn = iter(by_token.split([sum(row.mask) for row in batch.sequences.rows]))

    def annotate(episode: Episode) -> Episode:
        turns = (
            replace(turn, advantage=next(by_turn).mean().item()) if _is_trained(turn) else turn
            for turn in episode.turns
        )
        return replace(episode, turns=tuple(turns))

    return [replace(group, episodes=tuple(map(annotate, group.episodes))) for group in groups]


def _old_source(settings: RLSettings, sequences: int, is_gap_known: bool) -> OldSource:
    if not settings.recompute_logprobs:
        return "sampler"
    # With one optimizer step, the update's forward pass also gives the old log-probabilities.
    is_one_step = settings.passes == 1 and sequences <= settings.minibatch_rows
    is_needed_first = settings.needs_old_entropy or settings.kl.placement == "reward"
    is_needed_first |= settings.replay.expert
    is_needed_first |= bool(settings.replay.ratio and settings.max_reply_prob)
    return "update" if is_gap_known and is_one_step and not is_needed_first else "trainer"


def _units_of(group: Group, unit: str) -> list[list[Turn]]:
    """Returns the turns of each of a group's sequences, without those that are not trained."""
    by_episode = [list(filter(_is_trained, episode.turns)) for episode in group.episodes]
    if unit == "trajectory":
        return list(filter(None, by_episode))
    return [[turn] for turns in by_episode for turn in turns]


def _is_trained(turn: Turn) -> bool:
    return turn.train and turn.tokens is not None


def _group_advantages(
    groups: Sequence[Group],
    units: list[list[Turn]],
    entropies: Tensor,
    kl_penalties: Tensor,
    settings: AdvantageSettings,
) -> list[float]:
    """A sequence gets its first turn's advantage. Untrained turns count in the baseline."""
    if not units:
        return []
    trained = np.flatnonzero([_is_trained(turn) for turn in turns_of(episodes_of(groups))])
    firsts = trained[np.cumsum([0, *map(len, units[:-1])])]

    def by_turn(of_sequences: Tensor, default: float) -> Values:
        values = np.full(len(turns_of(episodes_of(groups))), default)
        values[firsts] = of_sequences.flatten()[: len(units)].tolist()
        return values

    turn_advantages = batch_advantages(
        groups, settings, by_turn(entropies, np.nan), by_turn(kl_penalties.sum(1), 0.0)
    )
    return list(map(float, turn_advantages[firsts]))


def _add_gae_advantages(
    batch: TrainingBatch,
    units: list[list[Turn]],
    values: Tensor,
    kl_penalties: Tensor,
    settings: AdvantageSettings,
    baseline: float,
) -> TrainingBatch:
    mask, ends = batch.old.mask.cpu(), batch.sequences.turn_ends()
    turn_rewards: list[float] = []
    for unit in units:
        earned = [turn.reward - settings.format_penalty * (not turn.valid) for turn in unit]
        turn_rewards += (
            earned if settings.reward_at == "turn" else [*[0.0] * (len(unit) - 1), sum(earned)]
        )
    at_turn_ends = kl_penalties.new_tensor(turn_rewards)
    rewards = torch.zeros_like(kl_penalties).masked_scatter(ends, at_turn_ends) - kl_penalties

    def estimate(predicted: Tensor) -> Tensor:
        if settings.name == "gae":
            return gae.gae(rewards, predicted, mask, settings.gamma, settings.lam)
        return gae.bilevel_gae(
            rewards, predicted, mask, ends, settings.gamma, settings.lam, settings.turn_gamma
        )

    critic_values = values.double().cpu()
    advantages = estimate(critic_values)
    targets = masked(advantages + critic_values, mask)
    if (share := settings.critic_share) < 1:
        advantages = estimate(share * critic_values + (1 - share) * baseline)
    advantages = gae.whiten(advantages, mask).to(values)
    return replace(batch, advantages=advantages, values=values, targets=targets.to(values))
