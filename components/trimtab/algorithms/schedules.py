"""Schedules, which change hyperparameters between iterations."""

import math

from pydantic import BaseModel

from trimtab.algorithms.settings import EntropyFloor, GrowingClip

# `learning_rate: auto` is a gain, times the square root of `target_kl` over the number of trained
# weights. An AdamW step moves every weight by about the rate, so one gain suits many model sizes.
_MIN_GAIN, _FIRST_GAIN, _MAX_GAIN = 0.03, 0.5, 7.0
_MAX_RISE, _MAX_FALL = 2.0, 4.0


class ScheduleState(BaseModel):
    """Holds the running values of the schedules, which checkpoints store."""

    entropy_floor: float | None = None
    entropy_bonus: float = 0.0
    """The amount that is added to `entropy_coef`."""
    baseline: float | None = None
    """The running mean score that the critic's values are blended with."""
    planned_iterations: int | None = None
    """`rl.iterations` when the run began. A schedule keeps its length if that is changed later."""
    rate_gain: float = _FIRST_GAIN
    """What `learning_rate: auto` has adapted."""

    def auto_rate(self, trained_weights: int, target_kl: float) -> float:
        """Returns the learning rate that `auto` stands for in this iteration."""
        return self.rate_gain * math.sqrt(target_kl / trained_weights)

    def adapt_rate(self, kl: float, target_kl: float) -> None:
        """Moves the rate halfway, in log space, to one that would have caused `target_kl`."""
        # The KL grows with the square of the rate. One that is not finite counts as far too large.
        factor = (target_kl / max(kl, 1e-12)) ** 0.25 if math.isfinite(kl) else 0.0
        factor = min(max(factor, 1 / _MAX_FALL), _MAX_RISE)
        self.rate_gain = min(max(self.rate_gain * factor, _MIN_GAIN), _MAX_GAIN)

    def update_entropy_bonus(self, entropy: float, settings: EntropyFloor) -> None:
        """Raises the bonus while the entropy is below the floor, and lowers it above."""
        if self.entropy_floor is None:
            self.entropy_floor = settings.nats or entropy / 2
        wanted = self.entropy_bonus + settings.rate * (self.entropy_floor - entropy)
        self.entropy_bonus = min(max(wanted, 0.0), settings.max_coef)

    def update_baseline(self, score: float, decay: float) -> float:
        """Returns the baseline for this batch, and then adds its mean score to the running mean."""
        baseline = score if self.baseline is None else self.baseline
        self.baseline = decay * baseline + (1 - decay) * score
        return baseline


def scheduled_grad_norm(iteration: int, planned: int, final: float, settings: GrowingClip) -> float:
    """Returns the bound on the gradient norm, which rises linearly to `final`."""
    progress = min(1.0, iteration / (settings.iterations or planned / 2))
    return settings.start + (final - settings.start) * progress
