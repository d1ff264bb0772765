"""Optional stabilisers that change from iteration to iteration. None is part of SAMPO."""

from pydantic import BaseModel

from trimtab.algorithms.settings import EntropyFloor, GrowingClip


class ScheduleState(BaseModel):
    entropy_floor: float | None = None
    entropy_bonus: float = 0.0
    """What is added to `entropy_coef`."""
    baseline: float | None = None
    """The running mean score that the critic's values are blended with."""

    def follow_entropy(self, entropy: float, settings: EntropyFloor) -> None:
        if self.entropy_floor is None:
            self.entropy_floor = settings.nats or entropy / 2
        wanted = self.entropy_bonus + settings.rate * (self.entropy_floor - entropy)
        self.entropy_bonus = min(max(wanted, 0.0), settings.max_coef)

    def follow_score(self, score: float, decay: float) -> float:
        """Gives the baseline for this batch, which its own score enters only afterwards."""
        baseline = score if self.baseline is None else self.baseline
        self.baseline = decay * baseline + (1 - decay) * score
        return baseline


def grown_clip(iteration: int, planned: int, final: float, settings: GrowingClip) -> float:
    progress = min(1.0, iteration / (settings.iterations or planned / 2))
    return settings.start + (final - settings.start) * progress
