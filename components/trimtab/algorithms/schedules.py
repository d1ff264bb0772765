"""Optional schedules, which change hyperparameters between iterations. No preset uses one."""

from pydantic import BaseModel

from trimtab.algorithms.settings import EntropyFloor, GrowingClip


class ScheduleState(BaseModel):
    """Holds the running values of the schedules, which checkpoints store."""

    entropy_floor: float | None = None
    entropy_bonus: float = 0.0
    """The amount that is added to `entropy_coef`."""
    baseline: float | None = None
    """The running mean score that the critic's values are blended with."""
    planned_iterations: int | None = None
    """`rl.iterations` when the run began. A schedule keeps its length if that is changed later."""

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
