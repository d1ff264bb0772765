"""Decides what to do about a collapse. The training loop carries it out."""

from dataclasses import dataclass

from pydantic import BaseModel

from trimtab.stability.events import Event
from trimtab.stability.settings import GuardSettings
from trimtab.stability.signs import Records, lost_entropy, symptoms
from trimtab.stability.standing import Measure, Standing

MASK_DELTA = 0.003
_ADVICE = (
    "Try a lower rl.learning_rate, fewer steps on each rollout (a larger rl.minibatch_rows), "
    "or a stricter loss, as sampo's is."
)


class GuardState(BaseModel):
    """The guard's memory, which a rollback does not rewind."""

    anchor: int = 0
    """The last iteration from before any decline."""
    rollbacks: int = 0
    rolled_back_at: int = 0
    entropy_floor: float | None = None
    announced: set[str] = set()
    """Troubles that go on, and that the user has been told of."""


@dataclass(frozen=True)
class Guard:
    settings: GuardSettings
    state: GuardState

    @property
    def watches(self) -> bool:
        return self.settings.action != "off"

    @property
    def acts(self) -> bool:
        return self.settings.action in ("stop", "rollback")

    @property
    def rate_factor(self) -> float:
        return self.settings.rate_factor**self.state.rollbacks

    def since_rollback(self, records: Records) -> Records:
        return records[self.state.rolled_back_at :]

    def is_news(self, trouble: str, holds: bool) -> bool:
        """True once for each spell of a trouble."""
        known = self.state.announced
        self.state.announced = known | {trouble} if holds else known - {trouble}
        return holds and trouble not in known and self.watches

    def respond(self, finding: str, records: Records, can_go_on: bool) -> Event:
        """A `rollback` is counted here, with its remedy."""
        settings, state = self.settings, self.state
        decline = records[max(state.anchor, state.rolled_back_at) :]
        if seen := symptoms(decline):
            finding += f" On the way, {'; '.join(seen)}."
        if not self.acts:
            return Event("collapse", f"{finding} {_ADVICE}")
        if settings.action == "stop" or state.rollbacks == settings.max_rollbacks or not can_go_on:
            tried = f" after {state.rollbacks} rollbacks" if state.rollbacks > 1 else ""
            return Event("stop", f"{finding} Stopped{tried}, with the best policy. {_ADVICE}")
        state.rollbacks += 1
        state.rolled_back_at = len(records)
        state.entropy_floor = lost_entropy(decline) or state.entropy_floor
        state.announced = set()
        restored = f"iteration {state.anchor}" if state.anchor else "the warm start"
        floor = f", an entropy floor of {state.entropy_floor:.2g}" if state.entropy_floor else ""
        return Event(
            "rollback",
            f"{finding} Restored {restored}, to go on with {self.rate_factor:.2g} of the learning "
            f"rate{floor} and sequence masking. That is rollback {state.rollbacks} of at most "
            f"{settings.max_rollbacks}.",
        )


def describe_fall(best: Standing, now: Standing, measure: Measure) -> str:
    form = ".3g" if measure == "reward" else ".1%"
    when = f"at iteration {best.iteration}" if best.iteration else "at the warm start"
    return (
        f"Collapse: validation {measure.replace('_', ' ')} fell from "
        f"{best.mean(measure):{form}} {when} to {now.mean(measure):{form}}."
    )
