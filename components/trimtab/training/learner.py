"""Updates the policy and its critic on one batch of rollouts."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trimtab.algorithms.advantages import episode_scores
from trimtab.algorithms.filters import RolloutBatch
from trimtab.algorithms.gae import value_loss
from trimtab.algorithms.losses import LossDenominators, LossInputs, aggregate, objective, update_kl
from trimtab.algorithms.schedules import ScheduleState, scheduled_grad_norm
from trimtab.episodes import Group, episodes_of, mean
from trimtab.models.devices import to_device
from trimtab.models.logprobs import LogprobProvider, TokenLogprobs
from trimtab.rollout.settings import RolloutSettings
from trimtab.training.batch import TrainingBatch, build_training_batch, with_advantages
from trimtab.training.engines.base import Engine, accumulate, count_trained, dummy_forward_backward
from trimtab.training.metrics import RatioStats, timed
from trimtab.training.replay import ReplayBuffer
from trimtab.training.settings import RLSettings
from trimtab.training.shuffling import shuffled_group_batches
from trimtab.training.state import Record
from trimtab.utils.distributed import Ranks
from trimtab.utils.hashing import derive_seed

_ROWS_FOR_KL = 128


@dataclass(frozen=True)
class Learner:
    """Holds the policy's engine, the replay buffer, and any reference model and critic."""

    engine: Engine
    reference: LogprobProvider | None
    critic: Engine | None = None
    replay: ReplayBuffer = field(default_factory=ReplayBuffer)

    def update(
        self,
        rollouts: RolloutBatch,
        settings: RLSettings,
        limits: RolloutSettings,
        schedules: ScheduleState,
        iteration: int,
        seed: int,
        is_on_policy: bool = False,
        on_groups: Callable[[list[Group]], object] | None = None,
    ) -> Record:
        """Computes the advantages of the kept groups, trains on them, and returns the metrics.

        Args:
            rollouts: This iteration's groups.
            settings: The method and the optimizer's hyperparameters.
            limits: Gives the sampling temperature and the most tokens that a row may have.
            schedules: The state of the schedules, which is updated in place.
            iteration: The number of finished iterations.
            seed: Decides the order of the mini-batches.
            is_on_policy: Whether exactly the policy's current weights sampled the rollouts.
            on_groups: Is called with the kept groups, once their turns have advantages.
        """
        record: Record = {}
        scores = episode_scores(episodes_of(rollouts.sampled), settings.advantage)
        mean_score = float(scores.mean()) if len(scores) else schedules.baseline or 0.0
        baseline = schedules.update_baseline(mean_score, settings.advantage.baseline_decay)
        replay = settings.replay
        replayed = self.replay.sample(math.ceil(replay.ratio * len(scores)), seed)
        with timed(record, "scoring"):
            batch = build_training_batch(
                rollouts.kept,
                self.engine.logprob_model,
                self.reference,
                settings,
                limits.temperature,
                self.critic.logprob_model if self.critic else None,
                baseline,
                is_on_policy,
                replayed,
            )
        kept = with_advantages(rollouts.kept, batch) if batch else rollouts.kept
        if on_groups:
            on_groups(kept)
        if replay.ratio:
            self.replay.add(kept + rollouts.dropped, replay, rollouts.expert)
            record |= {"replayed_episodes": len(replayed), "replay_buffer": len(self.replay)}
            record["replayed_rows"] = batch.replayed if batch else 0
        if batch is None:
            return record
        entropy = batch.metrics().get("entropy")
        hyperparameters = _scheduled_hyperparameters(settings, schedules, iteration, entropy)
        if is_auto := settings.learning_rate == "auto":
            weights = count_trained(self.engine.logprob_model)
            hyperparameters["learning_rate"] = schedules.auto_rate(weights, settings.target_kl)
        settings = settings.model_copy(update=hyperparameters)
        with timed(record, "update"):
            record |= update_policy(self.engine, batch, settings, limits, seed)
            if self.critic:
                record |= update_critic(self.critic, batch, settings, limits, seed)
            # Replayed turns are already likely, so their small KL must not raise the rate.
            if is_auto and record["optimizer_steps"] and batch.new_rows:
                record["kl_update"] = self._measure_kl(batch, limits.temperature, seed)
                schedules.adapt_rate(record["kl_update"], settings.target_kl)
        return record | batch.metrics() | hyperparameters

    def _measure_kl(self, batch: TrainingBatch, temperature: float, seed: int) -> float:
        """Runs the updated policy on some of the new rows, and returns their `update_kl`."""
        rows = random.Random(seed).sample(range(batch.new_rows), min(batch.new_rows, _ROWS_FOR_KL))
        forward = self.engine.logprob_model.compute_logprobs
        logp, _, mask = batch.sequences.select(rows).logprobs(forward, temperature)
        return update_kl(logp, batch.old.logp[rows, : mask.shape[1]], mask)

    def save(self, folder: Path) -> None:
        self.engine.save(folder)
        if self.engine.logprob_model.ranks.is_main_process:
            self.replay.save(folder)
        if self.critic:
            (folder / "critic").mkdir(exist_ok=True)
            self.critic.save(folder / "critic")

    def load(self, folder: Path) -> None:
        self.engine.load(folder)
        self.replay.load(folder)
        if self.critic:
            self.critic.load(folder / "critic")

    def close(self) -> None:
        for engine in filter(None, (self.critic, self.engine)):
            engine.close()


@dataclass
class MinibatchStats:
    """Holds sums over one mini-batch."""

    rows: int
    tokens: int
    loss: float = 0.0
    kl_old: float = 0.0
    clipped: int = 0
    grad_norm: float = math.nan
    ratios: RatioStats = field(default_factory=RatioStats)

    def __add__(self, other: "MinibatchStats") -> "MinibatchStats":
        """Adds another rank's part of the same mini-batch."""
        summed = ("loss", "kl_old", "clipped", "ratios")
        return replace(self, **{key: getattr(self, key) + getattr(other, key) for key in summed})


def update_policy(
    engine: Engine, batch: TrainingBatch, settings: RLSettings, limits: RolloutSettings, seed: int
) -> dict[str, float]:
    """Takes one optimizer step for each shuffled mini-batch, and returns the metrics.

    A step whose gradient is not finite is skipped and counted.
    """
    steps: list[MinibatchStats] = []
    trained: set[int] = set()
    skipped = 0
    for minibatch in _minibatches(batch, settings, seed):
        stats = accumulate_gradients(engine, batch, minibatch, settings, limits)
        stats.grad_norm = engine.step(float(settings.learning_rate), settings.max_grad_norm)
        if math.isfinite(stats.grad_norm):
            steps.append(stats)
            trained.update(row for row in minibatch if row < batch.new_rows)
        else:
            skipped += 1
    tokens, mask = sum(step.tokens for step in steps), batch.old.mask[: batch.new_rows]
    # For each row, the optimizer steps that this iteration took before using it. This is not the
    # staleness that `max_staleness` bounds, but the metrics' names are a stored format.
    earlier_steps = [index for index, step in enumerate(steps) for _ in range(step.rows)]
    return {
        "loss": mean(step.loss for step in steps),
        "grad_norm": mean(step.grad_norm for step in steps),
        "grad_norm_max": max((step.grad_norm for step in steps), default=0.0),
        "kl_old": sum(step.kl_old for step in steps) / max(tokens, 1),
        "clip_fraction": sum(step.clipped for step in steps) / max(tokens, 1),
        "optimizer_steps": len(steps),
        "skipped_steps": skipped,
        "staleness_mean": mean(earlier_steps),
        "staleness_max": max(len(steps) - 1, 0),
        "tokens_trained": int(mask[sorted(trained)].sum()),
        "tokens_dropped_nonfinite": int(mask.sum() - mask[sorted(trained)].sum()),
        **sum((step.ratios for step in steps), RatioStats()).metrics(),
    }


def accumulate_gradients(
    engine: Engine,
    batch: TrainingBatch,
    minibatch: list[int],
    settings: RLSettings,
    limits: RolloutSettings,
) -> MinibatchStats:
    """Runs forward and backward over each micro-batch of a mini-batch. It takes no step.

    `minibatch` has the indices of the batch's sequences. The result is summed over all ranks.
    """
    denominators = _denominators(batch, minibatch, settings, limits)

    def run_passes() -> list[tuple[list[int], Tensor]]:
        passes = _forward_micro_batches(engine, batch, minibatch, limits.temperature)
        return [
            (rows, _backward(engine, batch, index, output, settings, denominators))
            for rows, index, output in passes
        ]

    passes, stats = (
        accumulate(engine, run_passes),
        MinibatchStats(denominators.rows, denominators.tokens),
    )
    if passes:  # This is the one read from the device.
        loss, kl_old, clipped, *ratios = torch.stack([sums for _, sums in passes]).sum(0).tolist()
        stats = replace(stats, loss=loss, kl_old=kl_old, clipped=int(clipped))
        stats.ratios = RatioStats.from_sums(ratios)
    if batch.old_source != "trainer":
        filled_rows = [row for rows, _ in passes for row in rows]
        _all_gather_old(batch.old, filled_rows, engine.logprob_model.ranks)
    return reduce(add, engine.logprob_model.ranks.gather(stats))


def _backward(
    engine: Engine,
    batch: TrainingBatch,
    index: tuple[Tensor, slice],
    output: TokenLogprobs,
    settings: RLSettings,
    denominators: LossDenominators,
) -> Tensor:
    """Runs one micro-batch's backward pass, and returns the sums of `MinibatchStats`."""
    if batch.old_source == "update":
        batch.old.logp[index] = output.logp.detach()
    if batch.old_source != "trainer":
        batch.old.entropy[index] = output.entropy.detach()
    inputs = LossInputs(
        logp=output.logp,
        old_logp=batch.old.logp[index],
        advantages=batch.advantages[index],
        mask=output.mask,
        ref_logp=None if batch.ref_logp is None else batch.ref_logp[index],
        entropy=output.entropy,
    )
    terms = objective(inputs, settings, denominators, batch.importance_weights(index))
    engine.backward(terms.loss)
    with torch.no_grad():
        sums = [terms.loss, -inputs.log_ratio.sum(), terms.clipped.sum()]
        ratios = RatioStats.sums(inputs, settings.diagnostics.high_entropy)
        return torch.cat([torch.stack([each.double() for each in sums]), ratios])


def update_critic(
    engine: Engine, batch: TrainingBatch, settings: RLSettings, limits: RolloutSettings, seed: int
) -> dict[str, float]:
    """Takes one step of the critic for each of the policy's mini-batches, and returns metrics."""
    old_values, targets, clip = batch.values, batch.targets, settings.critic.value_clip
    assert old_values is not None
    assert targets is not None

    def run_passes(minibatch: list[int]) -> list[Tensor]:
        denominators, parts = _denominators(batch, minibatch, settings, limits), []
        for _, index, output in _forward_micro_batches(engine, batch, minibatch, 1.0):
            errors = value_loss(output.logp, old_values[index], targets[index], clip)
            loss = aggregate(errors, output.mask, settings.loss.aggregation, denominators)
            engine.backward(loss)
            parts.append(loss.detach())
        return parts

    losses: list[float] = []
    for minibatch in _minibatches(batch, settings, seed):
        total = sum(map(float, accumulate(engine, partial(run_passes, minibatch))), 0.0)
        if math.isfinite(engine.step(settings.critic.learning_rate, settings.max_grad_norm)):
            losses.append(sum(engine.logprob_model.ranks.gather(total)))
    return {"value_loss": mean(losses), "critic_steps": len(losses)}


def _minibatches(batch: TrainingBatch, settings: RLSettings, seed: int) -> Iterator[list[int]]:
    together = batch.group_sizes if settings.shuffle == "groups" else [1] * len(batch.sequences)
    for epoch in range(settings.passes):
        epoch_seed = derive_seed(seed, epoch) if epoch else seed
        yield from shuffled_group_batches(together, settings.minibatch_rows, epoch_seed)


def _denominators(
    batch: TrainingBatch, minibatch: list[int], settings: RLSettings, limits: RolloutSettings
) -> LossDenominators:
    turns = limits.max_turns if settings.unit == "trajectory" else 1
    return LossDenominators.of(batch.old.mask[minibatch], turns * limits.max_reply_tokens)


def _forward_micro_batches(
    engine: Engine, batch: TrainingBatch, minibatch: list[int], temperature: float
) -> Iterator[tuple[list[int], tuple[Tensor, slice], TokenLogprobs]]:
    """Yields each micro-batch's rows, its index into the batch's tensors, and its output."""
    sequences = batch.sequences.select(minibatch)
    for members in sequences.micro_batches(engine.logprob_model):
        if not members:
            dummy_forward_backward(engine)
            continue
        output = sequences.select(members).logprobs(engine.forward, temperature)
        rows = [minibatch[member] for member in members]
        on_device = to_device(np.array(rows), output.mask.device)
        yield rows, (on_device, slice(output.mask.shape[1])), output


def _all_gather_old(old: TokenLogprobs, filled_rows: list[int], ranks: Ranks) -> None:
    for tensor in (old.logp, old.entropy):
        for rows, values in ranks.gather((filled_rows, tensor[filled_rows].cpu())):
            tensor[rows] = values.to(tensor.device)


def _scheduled_hyperparameters(
    settings: RLSettings, schedules: ScheduleState, iteration: int, entropy: float | None
) -> dict[str, float]:
    hyperparameters = {}
    if floor := settings.entropy_floor:
        if entropy is not None:
            schedules.update_entropy_bonus(entropy, floor)
        hyperparameters["entropy_coef"] = settings.entropy_coef + schedules.entropy_bonus
    if clip := settings.growing_clip:
        planned = schedules.planned_iterations or settings.iterations
        hyperparameters["max_grad_norm"] = scheduled_grad_norm(
            iteration, planned, settings.max_grad_norm, clip
        )
    return hyperparameters
