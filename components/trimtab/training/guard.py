"""What the training records show, at no cost. They are too noisy to convict: validation does."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from trimtab.algorithms.settings import EntropyFloor
from trimtab.episodes import mean
from trimtab.training.learner import Learner
from trimtab.training.metrics import timed
from trimtab.training.settings import GuardSettings, RLSettings
from trimtab.training.state import (
    EVENTS,
    Event,
    GuardState,
    Measure,
    Record,
    RLState,
    ValidationResult,
)
from trimtab.utils.distributed import Ranks
from trimtab.utils.files import remove

Records = Sequence[Mapping[str, Any]]

_RECENT = 5
_KL_JUMP = 4
_LARGE_KL = 0.05
_FORMAT_DIP = 0.1
_BROKEN_ITERATIONS = 3


def should_validate_early(records: Records) -> bool:
    """Whether the last iteration is reason to validate before it is due."""
    *earlier, now = records[-_RECENT - 1 :]
    if now.get("skipped_steps") or now["diverged_share"]:
        return True
    usual_kl = median([abs(each.get("kl_old", 0.0)) for each in earlier] or [0.0])
    if abs(now.get("kl_old", 0.0)) > max(_LARGE_KL, _KL_JUMP * usual_kl):
        return True
    if not earlier:
        return False
    success, valid = (fmean(each[name] for each in earlier) for name in ("success", "valid_format"))
    # Episodes of a group share their luck, so groups are what counts.
    noise = math.sqrt(success * (1 - success) / now["groups_sampled"])
    dip = success - now["success"]
    return bool(dip > max(2 * noise, 0.05) or valid - now["valid_format"] > _FORMAT_DIP)


def cannot_step(records: Records) -> bool:
    """Whether no step has had a finite gradient for some time, so that waiting will not help."""
    last = records[-_BROKEN_ITERATIONS:]
    broken = [each for each in last if each.get("skipped_steps") and not each["optimizer_steps"]]
    return len(broken) == _BROKEN_ITERATIONS


def lost_entropy(records: Records) -> float | None:
    """Half the first entropy, if the last is below that."""
    entropies = [each["entropy"] for each in records if "entropy" in each]
    return entropies[0] / 2 if entropies and entropies[-1] < entropies[0] / 2 else None


def symptoms(records: Records) -> list[str]:
    """In words, what went wrong between the first record and the last."""
    first, last = records[0], records[-1]
    found = []
    if skipped := sum(each.get("skipped_steps", 0) for each in records):
        found.append(f"{skipped} steps had a gradient that was not finite")
    if last["diverged_share"]:
        found.append("the logits ceased to be finite")
    if (moved := max(abs(each.get("kl_old", 0.0)) for each in records)) > _LARGE_KL:
        found.append(f"updates left the policy that collected their data (KL {moved:.2g})")
    if first["valid_format"] - last["valid_format"] > _FORMAT_DIP:
        before, after = first["valid_format"], last["valid_format"]
        found.append(f"valid replies fell from {before:.0%} to {after:.0%}")
    if lost_entropy(records):
        found.append("the entropy fell by more than half")
    if last["flat_share"] - first["flat_share"] > 0.3:
        found.append(f"{last['flat_share']:.0%} of the groups had become flat")
    return found


_FLAT_WHEN_SOLVED = 0.8
_FLAT_WHEN_STALLED = 0.9
_ALWAYS_FAILING = 0.05


def find_plateau(records: Records, solved_success: float) -> Event | None:
    """Success alone does not solve a task: while returns differ, there is more to learn."""
    success, flat = (mean(each[name] for each in records) for name in ("success", "flat_share"))
    share = "No group" if flat == 1 else f"Only {1 - flat:.0%} of the groups"
    finding = f"{share} had episodes of different return in the last {len(records)} iterations"
    if success >= solved_success and flat >= _FLAT_WHEN_SOLVED:
        tasks = "all tasks" if success == 1 else f"{success:.1%} of the tasks"
        return Event("solved", f"{finding}: {tasks} succeed. Use harder tasks to go further.")
    # Failures in groups that have contrast are still being learned from.
    if flat < 1 and (flat < _FLAT_WHEN_STALLED or flat - success < _ALWAYS_FAILING):
        return None
    if success <= 1 - flat:
        cause = (
            f"{'nearly ' if success else ''}all tasks fail. "
            "Use a stronger warm start, easier tasks or more rollout.max_turns"
        )
    else:
        cause = (
            f"each task always succeeds or always fails ({success:.0%} succeed). "
            "Raise rollout.temperature, rl.group_size or rl.entropy_coef"
        )
    return Event("stall", f"{finding}: {cause}.")


MASK_DELTA = 0.003
_ADVICE = (
    "Try a lower rl.learning_rate, fewer steps on each rollout (a larger rl.minibatch_rows), "
    "or a stricter loss, as sampo's is."
)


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

    def is_first_occurrence(self, trouble: str, holds: bool) -> bool:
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


def describe_fall(best: ValidationResult, now: ValidationResult, measure: Measure) -> str:
    form = ".3g" if measure == "reward" else ".1%"
    when = f"at iteration {best.iteration}" if best.iteration else "at the warm start"
    return (
        f"Collapse: validation {measure.replace('_', ' ')} fell from "
        f"{best.mean(measure):{form}} {when} to {now.mean(measure):{form}}."
    )


@dataclass(frozen=True)
class CollapseGuard:
    settings: RLSettings
    state: RLState
    learner: Learner
    folder: Path
    validate: Callable[[], ValidationResult]
    export: Callable[[Path], None]
    ranks: Ranks

    @property
    def guard(self) -> Guard:
        return Guard(self.settings.guard, self.state.guard)

    @property
    def best_folder(self) -> Path:
        return self.folder / f"best-{self.state.best.iteration}"

    @property
    def anchor_folder(self) -> Path:
        return self.folder / f"anchor-{self.state.guard.anchor}"

    @property
    def needed(self) -> tuple[Path, Path]:
        """What a checkpoint of this moment cannot be resumed without."""
        return self.best_folder, self.anchor_folder

    @property
    def is_budget_spent(self) -> bool:
        return self.settings.is_spent(self.state.iteration, self.state.env_steps)

    def settings_now(self) -> RLSettings:
        """The user's, with the remedies of the rollbacks so far."""
        given, memory, factor = self.settings, self.state.guard, self.guard.rate_factor
        if not memory.rollbacks:
            return given
        own_delta = given.loss.seq_mask_delta
        delta = MASK_DELTA if own_delta is None else min(own_delta, MASK_DELTA)
        floor = EntropyFloor(nats=memory.entropy_floor) if memory.entropy_floor else None
        critic_rate = factor * given.critic.learning_rate
        remedies = {
            "learning_rate": factor * given.learning_rate,
            "critic": given.critic.model_copy(update={"learning_rate": critic_rate}),
            "loss": given.loss.model_copy(update={"seq_mask_delta": delta}),
            "entropy_floor": given.entropy_floor or floor,
        }
        return given.model_copy(update=remedies)

    def validate_initial_policy(self, record: Record) -> None:
        with timed(record, "validation"):
            standing = self.validate()
            record |= _measures(standing, "validation")
            self._keep_as_best(standing)
            self._keep_as_anchor()

    def review(self) -> None:
        """Judges the iteration whose record came last, and adds to that record."""
        state, guard, record = self.state, self.guard, self.state.records[-1]
        recent, events = guard.since_rollback(state.records), []
        plateau, ends = self._find_plateau()
        is_scheduled = state.iteration > 1 and state.iteration % self.settings.validation.every == 0
        is_due = is_scheduled or ends or self.is_budget_spent
        is_suspect = guard.watches and "collapse" not in state.guard.announced
        collapse = None
        if is_due or (is_suspect and should_validate_early(recent)):
            with timed(record, "validation"):
                collapse = self._examine(record, is_due)
        if guard.is_first_occurrence("nonfinite", bool(skipped := record.get("skipped_steps"))):
            events.append(Event("nonfinite", f"Skipped {skipped} steps: no finite gradient."))
        if collapse and guard.acts:
            events.append(collapse)
            self._act_on(collapse)
        else:
            events += filter(None, [collapse])
            if (guard.is_first_occurrence("plateau", bool(plateau)) or ends) and plateau:
                events.append(plateau)
            state.ending = plateau if ends else None
        if events:
            record[EVENTS] = list(map(asdict, events))
        state.reviewed = state.iteration

    def prune_checkpoints(self, spared: Collection[Path]) -> None:
        """Only after a checkpoint. `spared` is what the one before it needs."""
        for folder in (*self.folder.glob("best-*"), *self.folder.glob("anchor-*")):
            if self.ranks.is_main_process and folder not in (*self.needed, *spared):
                remove(folder)

    def _find_plateau(self) -> tuple[Event | None, bool]:
        """The plateau that the run is on, and whether that ends it."""
        settings, state = self.settings, self.state
        # During the filter's warm-up, flat groups are expected: they teach the format.
        start = max(state.guard.rolled_back_at, settings.filter.warmup)
        window = state.records[start:][-settings.stall_iterations :]
        if len(window) < min(settings.stall_iterations, settings.iterations):
            return None, False
        plateau = find_plateau(window, settings.guard.solved_success)
        is_solved = plateau is not None and plateau.kind == "solved"
        is_all_flat = all(each["flat_share"] == 1 for each in window)
        return plateau, is_all_flat or (is_solved and self.guard.acts)

    def _examine(self, record: Record, is_due: bool) -> Event | None:
        """A check out of turn can only convict, so a guard that never acts changes nothing."""
        state, guard, now = self.state, self.guard, self.validate()
        # It also catches a policy at its worst, in a dip that a healthy run may climb out of.
        fallen = state.best.find_regression(
            now, self.settings.guard.min_drop * (1 if is_due else 2)
        )
        finding = describe_fall(state.best, now, fallen) if fallen else None
        if not finding and guard.watches and cannot_step(guard.since_rollback(state.records)):
            finding = "Collapse: no step has a finite gradient any more."
        # The first record's own keys belong to the warm start.
        name = "last_validation" if state.iteration == 1 else "validation"
        record |= _measures(now, name if is_due or finding else "check")
        if is_due and not finding:
            if now.rank >= state.best.rank:
                self._keep_as_best(now)
            if state.best.is_matched_by(now) and not self.is_budget_spent:
                self._keep_as_anchor()
        if guard.is_first_occurrence("collapse", bool(finding)) and finding:
            return guard.respond(finding, state.records, can_go_on=not self.is_budget_spent)
        return None

    def _act_on(self, collapse: Event) -> None:
        if collapse.kind == "rollback":
            self.learner.load(self.anchor_folder)
            self.state.switches = self.state.switches_at_anchor.model_copy()
        else:
            self.state.ending = collapse

    def _keep_as_best(self, standing: ValidationResult) -> None:
        self.state.best = standing
        self.export(self.best_folder)

    def _keep_as_anchor(self) -> None:
        state = self.state
        state.guard.anchor, state.switches_at_anchor = state.iteration, state.switches.model_copy()
        if self.settings.guard.action == "rollback":
            with self.ranks.atomic_dir(self.anchor_folder) as draft:
                self.learner.save(draft)


def _measures(standing: ValidationResult, name: str) -> Record:
    return {f"{name}_success": standing.mean("success"), f"{name}_reward": standing.mean("reward")}
