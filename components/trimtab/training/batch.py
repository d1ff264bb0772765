"""The sequences that a loss sees: each a turn, or all the turns of an episode.

An episode is scored turn by turn, each after the very prompt that it was sampled from, and the
scores are then joined. Where the turns extend each other, the prefix tree computes them as one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trimtab.algorithms import gae
from trimtab.algorithms.advantages import Values, batch_advantages
from trimtab.algorithms.losses import importance_weights, kl_estimate, masked, row_means
from trimtab.algorithms.settings import AdvantageSettings
from trimtab.episodes import Group, Row, Turn, episodes_of, turns_of
from trimtab.models.logprobs import LogprobModel, LogprobProvider, TokenLogprobs
from trimtab.models.prefix_tree import partition_micro_batches, prefix_packer
from trimtab.training.settings import RLSettings


@dataclass(frozen=True)
class Sequences:
    turns: list[list[Row]]
    """The rows of each sequence."""

    def __len__(self) -> int:
        return len(self.turns)

    def pick(self, indices: Sequence[int]) -> "Sequences":
        return Sequences([self.turns[index] for index in indices])

    @property
    def rows(self) -> list[Row]:
        return [row for own in self.turns for row in own]

    def score(
        self, scoring: Callable[[Sequence[Row], float], TokenLogprobs], temperature: float
    ) -> TokenLogprobs:
        """[sequences, tokens], over the trained tokens only."""
        scores = scoring(rows := self.rows, temperature)
        if len(rows) == len(self):
            return scores
        mask = self._mask(scores.mask.device)
        logp, entropy = (
            each.new_zeros(mask.shape).masked_scatter(mask, each[scores.mask])
            for each in scores[:2]
        )
        return TokenLogprobs(logp, entropy, mask)

    def turn_ends(self) -> Tensor:
        """[sequences, tokens]: true on each turn's last trained token."""
        ends = torch.zeros_like(self._mask(torch.device("cpu")))
        for index, own in enumerate(self.turns):
            ends[index, torch.tensor([sum(row.mask) for row in own]).cumsum(0) - 1] = True
        return ends

    def micro_batches(self, logprob_model: LogprobModel) -> list[list[int]]:
        """This rank's. No sequence is split, since a loss may take its mean."""
        if len(rows := self.rows) == len(self):
            return logprob_model.micro_batches(rows)
        units = [[row.ids for row in own] for own in self.turns]
        pack, ranks = prefix_packer(units, shares=logprob_model.use_tree), logprob_model.ranks
        return partition_micro_batches(pack, logprob_model.tokens_per_pass, ranks.size)[ranks.rank]

    def _mask(self, device: torch.device) -> Tensor:
        counts = torch.tensor(
            [sum(sum(row.mask) for row in own) for own in self.turns], device=device
        )
        return torch.arange(int(counts.max()), device=device) < counts[:, None]


@dataclass(frozen=True)
class TrainingBatch:
    """Every tensor is [sequences, tokens]."""

    sequences: Sequences
    advantages: Tensor
    old: TokenLogprobs
    ref_logp: Tensor
    sampler_logp: Tensor
    """The log-probabilities that the sampler reported."""
    weights: Tensor | None = None
    """The importance correction, if the sampler differed by more than rounding."""
    values: Tensor | None = None
    targets: Tensor | None = None
    """The critic's values before the update, and what they should have been."""
    is_old_pending: bool = False
    """`old` is a placeholder, which the update's only pass fills in."""

    def metrics(self) -> dict[str, float]:
        logp, entropy, mask = self.old
        gaps = (logp - self.sampler_logp)[mask].abs()
        measured = {
            "entropy": entropy[mask].mean().item(),
            "kl_reference": kl_estimate(logp, self.ref_logp, mask, "k3")[mask].mean().item(),
            "sampler_gap": gaps.max().item(),
            "sampler_gap_mean": gaps.mean().item(),
            "rows": len(self.sequences),
        }
        if self.weights is not None:
            is_bounded = self.weights != (logp - self.sampler_logp).exp()
            measured["correction_bounded"] = is_bounded[mask].float().mean().item()
        if self.values is not None and self.targets is not None:
            spread = self.targets[mask].var(correction=0).item()
            missed = (self.targets - self.values)[mask].var(correction=0).item()
            measured["value_explained_variance"] = 1 - missed / spread if spread else 0.0
        return measured


def build_training_batch(
    groups: Sequence[Group],
    policy: LogprobProvider,
    reference: LogprobProvider,
    settings: RLSettings,
    temperature: float,
    critic: LogprobProvider | None = None,
    baseline: float = 0.0,
    is_on_policy: bool = False,
) -> TrainingBatch | None:
    """Made of the ids that were sampled. None if there is no turn to train on.

    `is_on_policy` says that the policy itself sampled them, so that they need no correction.
    """
    by_episode = [list(filter(_is_trained, episode.turns)) for episode in episodes_of(groups)]
    units = (
        by_episode if settings.unit == "trajectory" else [[t] for own in by_episode for t in own]
    )
    if not (units := list(filter(None, units))):
        return None
    tokens = [[turn.tokens for turn in own if turn.tokens] for own in units]
    sequences = Sequences(
        [[Row.of_turn(each.prompt, each.reply) for each in own] for own in tokens]
    )
    ref_logp, _, mask = sequences.score(reference.compute_logprobs, temperature)
    reported = ref_logp.new_tensor([p for own in tokens for each in own for p in each.logprobs])
    sampler_logp = torch.zeros_like(ref_logp).masked_scatter(mask, reported)
    if is_old_pending := is_on_policy and _update_yields_old(settings, len(sequences)):
        old = TokenLogprobs(sampler_logp.clone(), torch.zeros_like(ref_logp), mask)
    else:
        old = sequences.score(policy.compute_logprobs, temperature)
    experience = TrainingBatch(
        sequences=sequences,
        advantages=torch.zeros_like(old.logp),
        old=old,
        is_old_pending=is_old_pending,
        ref_logp=ref_logp,
        sampler_logp=sampler_logp,
        weights=importance_weights(old.logp - sampler_logp, settings.correction),
    )
    kl = settings.kl
    costs = kl_estimate(old.logp, experience.ref_logp, old.mask, kl.estimator).double().cpu()
    costs *= kl.coef if kl.placement == "reward" else 0.0
    if critic:
        values = sequences.score(critic.compute_logprobs, 1.0).logp
        experience = _credit_by_critic(
            experience, units, values, costs, settings.advantage, baseline
        )
    else:
        experience = _credit_by_group(experience, groups, units, costs, settings.advantage)
    bounds = settings.advantage.clip
    return (
        replace(experience, advantages=experience.advantages.clamp(*bounds))
        if bounds
        else experience
    )


def _update_yields_old(settings: RLSettings, sequences: int) -> bool:
    """One step's pass is the old policy's, which will do if nothing needs its scores before."""
    is_one_step = settings.passes == 1 and sequences <= settings.minibatch_rows
    needs_entropy = settings.entropy_floor or settings.advantage.name == "empg"
    return is_one_step and not needs_entropy and settings.kl.placement != "reward"


def _is_trained(turn: Turn) -> bool:
    return turn.train and turn.tokens is not None


def _credit_by_group(
    experience: TrainingBatch,
    groups: Sequence[Group],
    units: list[list[Turn]],
    costs: Tensor,
    settings: AdvantageSettings,
) -> TrainingBatch:
    """A sequence's first turn stands for it. Untrained turns count in the groups' statistics."""
    _, entropy, mask = experience.old
    trained = np.flatnonzero([_is_trained(turn) for turn in turns_of(episodes_of(groups))])
    firsts = trained[np.cumsum([0, *map(len, units[:-1])])]

    def by_turn(of_sequences: Tensor, elsewhere: float) -> Values:
        values = np.full(len(turns_of(episodes_of(groups))), elsewhere)
        values[firsts] = of_sequences.flatten().tolist()
        return values

    entropies = by_turn(row_means(entropy, mask), np.nan)
    credit = batch_advantages(groups, settings, entropies, by_turn(costs.sum(1), 0.0))
    advantages = entropy.new_tensor(credit[firsts].tolist())[:, None].expand_as(entropy)
    return replace(experience, advantages=advantages)


def _credit_by_critic(
    experience: TrainingBatch,
    units: list[list[Turn]],
    values: Tensor,
    costs: Tensor,
    settings: AdvantageSettings,
    baseline: float,
) -> TrainingBatch:
    mask, ends = experience.old.mask.cpu(), experience.sequences.turn_ends()
    paid: list[float] = []
    for own in units:
        earned = [turn.reward - settings.format_penalty * (not turn.valid) for turn in own]
        paid += earned if settings.reward_at == "turn" else [*[0.0] * (len(own) - 1), sum(earned)]
    rewards = torch.zeros_like(costs).masked_scatter(ends, costs.new_tensor(paid)) - costs

    def estimate(under: Tensor) -> Tensor:
        if settings.name == "gae":
            return gae.gae(rewards, under, mask, settings.gamma, settings.lam)
        return gae.bilevel_gae(
            rewards, under, mask, ends, settings.gamma, settings.lam, settings.turn_gamma
        )

    plain = values.double().cpu()
    advantages = estimate(plain)
    targets = masked(advantages + plain, mask)
    if (share := settings.critic_share) < 1:
        advantages = estimate(share * plain + (1 - share) * baseline)
    advantages = gae.whiten(advantages, mask).to(values)
    return replace(experience, advantages=advantages, values=values, targets=targets.to(values))
