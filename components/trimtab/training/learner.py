"""The policy and its critic, and all that one batch of groups does to them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from pathlib import Path

from trimtab.algorithms.advantages import episode_scores
from trimtab.algorithms.filters import RolloutBatch
from trimtab.algorithms.gae import value_loss
from trimtab.algorithms.losses import LossDenominators, LossInputs, aggregate, objective
from trimtab.algorithms.schedules import ScheduleState, grown_clip
from trimtab.episodes import episodes_of, mean
from trimtab.models.logprobs import LogprobProvider, TokenLogprobs
from trimtab.rollout.settings import RolloutSettings
from trimtab.training.batch import TrainingBatch, build_training_batch
from trimtab.training.engines.base import Engine, dummy_forward_backward
from trimtab.training.metrics import RatioStats, timed
from trimtab.training.settings import RLSettings
from trimtab.training.shuffling import shuffled_batches
from trimtab.training.state import Record
from trimtab.utils.distributed import Ranks
from trimtab.utils.hashing import derive_seed


@dataclass
class MinibatchStats:
    """Sums over one mini-batch."""

    rows: int
    tokens: int
    loss: float = 0.0
    kl_old: float = 0.0
    clipped: int = 0
    grad_norm: float = math.nan
    drift: RatioStats = field(default_factory=RatioStats)

    def __add__(self, other: "MinibatchStats") -> "MinibatchStats":
        """With another rank's part of the same mini-batch."""
        summed = ("loss", "kl_old", "clipped", "drift")
        return replace(self, **{key: getattr(self, key) + getattr(other, key) for key in summed})


def update_policy(
    engine: Engine,
    experience: TrainingBatch,
    settings: RLSettings,
    limits: RolloutSettings,
    seed: int,
) -> dict[str, float]:
    """One optimiser step per mini-batch."""
    taken: list[MinibatchStats] = []
    trained: set[int] = set()
    skipped = 0
    for minibatch in _minibatches(experience, settings, seed):
        tally = accumulate_gradients(engine, experience, minibatch, settings, limits)
        tally.grad_norm = engine.step(settings.learning_rate, settings.max_grad_norm)
        if math.isfinite(tally.grad_norm):
            taken.append(tally)
            trained.update(minibatch)
        else:
            skipped += 1
    tokens, mask = sum(step.tokens for step in taken), experience.old.mask
    return {
        "loss": mean(step.loss for step in taken),
        "grad_norm": mean(step.grad_norm for step in taken),
        "grad_norm_max": max((step.grad_norm for step in taken), default=0.0),
        "kl_old": sum(step.kl_old for step in taken) / max(tokens, 1),
        "clip_fraction": sum(step.clipped for step in taken) / max(tokens, 1),
        "optimizer_steps": len(taken),
        "skipped_steps": skipped,
        # The nth step trains on rows that are n steps old.
        "staleness_mean": mean(age for age, step in enumerate(taken) for _ in range(step.rows)),
        "staleness_max": max(len(taken) - 1, 0),
        "tokens_trained": int(mask[sorted(trained)].sum()),
        "tokens_dropped_nonfinite": int(mask.sum() - mask[sorted(trained)].sum()),
        **sum((step.drift for step in taken), RatioStats()).metrics(),
    }


def accumulate_gradients(
    engine: Engine,
    experience: TrainingBatch,
    minibatch: list[int],
    settings: RLSettings,
    limits: RolloutSettings,
) -> MinibatchStats:
    """Leaves the mini-batch's gradient in the engine."""
    totals = _totals(experience, minibatch, settings, limits)
    tally, scored = MinibatchStats(totals.rows, totals.tokens), list[int]()
    for part, now in _micro_batches(engine, experience, minibatch, limits.temperature):
        if experience.is_old_pending:
            experience.old.logp[part] = now.logp.detach()
            experience.old.entropy[part] = now.entropy.detach()
            scored += part[0]
        inputs = LossInputs(
            now.logp, experience.old.logp[part], experience.advantages[part], now.mask
        )
        weights = None if experience.weights is None else experience.weights[part]
        terms = objective(inputs, experience.ref_logp[part], now.entropy, settings, totals, weights)
        engine.backward(terms.loss)
        tally.loss += terms.loss.item()
        tally.kl_old -= inputs.log_ratio.sum().item()
        tally.clipped += int(terms.clipped.sum())
        threshold = settings.diagnostics.high_entropy
        tally.drift += RatioStats.of(inputs, experience.ref_logp[part], now.entropy, threshold)
    if experience.is_old_pending:
        _share_old(experience.old, scored, engine.logprob_model.ranks)
    return reduce(add, engine.logprob_model.ranks.gather(tally))


def _share_old(old: TokenLogprobs, scored: list[int], ranks: Ranks) -> None:
    for tensor in (old.logp, old.entropy):
        for rows, values in ranks.gather((scored, tensor[scored].cpu())):
            tensor[rows] = values.to(tensor.device)


def update_critic(
    engine: Engine,
    experience: TrainingBatch,
    settings: RLSettings,
    limits: RolloutSettings,
    seed: int,
) -> dict[str, float]:
    old, targets, clip = experience.values, experience.targets, settings.critic.value_clip
    assert old is not None
    assert targets is not None
    losses: list[float] = []
    for minibatch in _minibatches(experience, settings, seed):
        totals, total = _totals(experience, minibatch, settings, limits), 0.0
        for part, now in _micro_batches(engine, experience, minibatch, 1.0):
            errors = value_loss(now.logp, old[part], targets[part], clip)
            loss = aggregate(errors, now.mask, settings.loss.aggregation, totals)
            engine.backward(loss)
            total += loss.item()
        if math.isfinite(engine.step(settings.critic.learning_rate, settings.max_grad_norm)):
            losses.append(sum(engine.logprob_model.ranks.gather(total)))
    return {"value_loss": mean(losses), "critic_steps": len(losses)}


def _minibatches(experience: TrainingBatch, settings: RLSettings, seed: int) -> Iterator[list[int]]:
    for number in range(settings.passes):
        order = derive_seed(seed, number) if number else seed
        yield from shuffled_batches(len(experience.sequences), settings.minibatch_rows, order)


def _totals(
    experience: TrainingBatch, minibatch: list[int], settings: RLSettings, limits: RolloutSettings
) -> LossDenominators:
    turns = limits.max_turns if settings.unit == "trajectory" else 1
    return LossDenominators.of(experience.old.mask[minibatch], turns * limits.max_reply_tokens)


def _micro_batches(
    engine: Engine, experience: TrainingBatch, minibatch: list[int], temperature: float
) -> Iterator[tuple[tuple[list[int], slice], TokenLogprobs]]:
    """Each one's part of the experience's tensors, and its scores now."""
    sequences = experience.sequences.pick(minibatch)
    for places in sequences.micro_batches(engine.logprob_model):
        if not places:
            dummy_forward_backward(engine)
            continue
        now = sequences.pick(places).score(engine.forward, temperature)
        yield ([minibatch[place] for place in places], slice(now.mask.shape[1])), now


@dataclass(frozen=True)
class Learner:
    engine: Engine
    reference: LogprobProvider
    critic: Engine | None = None

    def update(
        self,
        batch: RolloutBatch,
        settings: RLSettings,
        limits: RolloutSettings,
        schedules: ScheduleState,
        iteration: int,
        seed: int,
        is_on_policy: bool = False,
    ) -> Record:
        record: Record = {}
        scores = episode_scores(episodes_of(batch.sampled), settings.advantage)
        mean_score = float(scores.mean()) if len(scores) else schedules.baseline or 0.0
        baseline = schedules.follow_score(mean_score, settings.advantage.baseline_decay)
        with timed(record, "scoring"):
            policy, critic = (
                self.engine.logprob_model,
                self.critic.logprob_model if self.critic else None,
            )
            experience = build_training_batch(
                batch.kept,
                policy,
                self.reference,
                settings,
                limits.temperature,
                critic,
                baseline,
                is_on_policy,
            )
        if experience is None:
            return record
        dials = _switched_dials(settings, schedules, iteration, experience.metrics()["entropy"])
        settings = settings.model_copy(update=dials)
        with timed(record, "update"):
            record |= update_policy(self.engine, experience, settings, limits, seed)
            if self.critic:
                record |= update_critic(self.critic, experience, settings, limits, seed)
        return record | experience.metrics() | dials

    def save(self, folder: Path) -> None:
        self.engine.save(folder)
        if self.critic:
            (folder / "critic").mkdir(exist_ok=True)
            self.critic.save(folder / "critic")

    def load(self, folder: Path) -> None:
        self.engine.load(folder)
        if self.critic:
            self.critic.load(folder / "critic")

    def close(self) -> None:
        for engine in filter(None, (self.critic, self.engine)):
            engine.close()


def _switched_dials(
    settings: RLSettings, schedules: ScheduleState, iteration: int, entropy: float
) -> dict[str, float]:
    dials = {}
    if floor := settings.entropy_floor:
        schedules.follow_entropy(entropy, floor)
        dials["entropy_coef"] = settings.entropy_coef + schedules.entropy_bonus
    if clip := settings.growing_clip:
        final = settings.max_grad_norm
        dials["max_grad_norm"] = grown_clip(iteration, settings.iterations, final, clip)
    return dials
