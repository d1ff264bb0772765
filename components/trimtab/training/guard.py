"""The collapse guard: it schedules validation, tracks the best checkpoint and rolls back.

Training metrics are noisy, so they can only trigger an early validation. Whether the policy has
collapsed is decided on the validation tasks, which are the same every time.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path
from statistics import fmean, median, pvariance
from typing import Any, NamedTuple

from trimtab.algorithms.settings import EntropyFloor
from trimtab.episodes import mean
from trimtab.training.checkpoints import Checkpointable
from trimtab.training.metrics import timed
from trimtab.training.settings import RLSettings
from trimtab.training.state import (
    EVENTS,
    Event,
    Measure,
    Record,
    RLState,
    ValidationResult,
    part_metrics,
)
from trimtab.utils.distributed import Ranks
from trimtab.utils.files import remove

# These are all of the guard's thresholds, other than the settings under `rl.guard`.

# A collapse.
_COLLAPSE_STANDARD_ERRORS = 3
_COLLAPSE_FORMAT_DROP = 0.5
_WEAK_POLICY_DROP_SHARE = 0.5  # Of the best success, where that gives less than `min_drop`.
_LARGE_DROP_FACTOR = 2  # On `min_drop`. One validation is enough to show a drop this large.
_NONFINITE_ITERATIONS = 3
# A checkpoint counts as good within this many standard errors of the best.
_GOOD_STANDARD_ERRORS = 1
# An early validation, judged against the mean or median of the recent iterations.
_RECENT_ITERATIONS = 5
_LARGE_KL = 0.05
_KL_JUMP_FACTOR = 4
_SUCCESS_DIP = 0.05
_SUCCESS_DIP_STANDARD_ERRORS = 2
_FORMAT_DIP = 0.1
# The diagnosis of a collapse, and the remedies after a rollback.
_FLAT_SHARE_RISE = 0.3
_ENTROPY_FLOOR_SHARE = 0.5
_ENTROPY_RISE_FACTOR = 2
_ROLLBACK_SEQ_MASK_DELTA = 0.003
# A plateau.
_FLAT_SHARE_WHEN_SOLVED = 0.8
_FLAT_SHARE_WHEN_STALLED = 0.9
_FAILING_SHARE_WHEN_STALLED = 0.05

_ADVICE = (
    "Try a lower rl.learning_rate, fewer steps on each rollout (a larger rl.minibatch_rows), "
    "or a stricter loss, as sampo's is."
)
_ENTROPY_ADVICE = "Try a lower rl.entropy_coef."

Records = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class CollapseGuard:
    """Reviews each iteration, and keeps the best and the last good checkpoint.

    The best checkpoint is the model that the run exports. The last good checkpoint is the latest
    one that was about as good on validation; it includes the optimizer, and a rollback restores it.

    Attributes:
        settings: The user's settings, without the remedies of any rollback.
        state: The run's state, which is updated in place.
        learner: Saves and restores the weights and optimizers of the policy and the critic.
        folder: The run's checkpoint folder.
        validate: Evaluates the current policy on the validation tasks.
        export: Writes the current policy to a Hugging Face folder.
        ranks: The processes of the job, which must all make the same calls.
    """

    settings: RLSettings
    state: RLState
    learner: Checkpointable
    folder: Path
    validate: Callable[[], ValidationResult]
    export: Callable[[Path], None]
    ranks: Ranks

    @property
    def best_folder(self) -> Path:
        return self.required_folders[0]

    @property
    def last_good_folder(self) -> Path:
        return self.required_folders[1]

    @property
    def required_folders(self) -> tuple[Path, Path]:
        """Lists the folders that a checkpoint saved now would need in order to resume."""
        best, last_good = self.state.required_folders
        return self.folder / best, self.folder / last_good

    @property
    def is_budget_spent(self) -> bool:
        return self.settings.is_budget_spent(self.state.iteration, self.state.env_steps)

    def effective_settings(self) -> RLSettings:
        """Returns the user's settings, with the remedies of the rollbacks so far applied."""
        settings, guard = self.settings, self.state.guard
        if guard.is_entropy_bonus_off:
            settings = settings.model_copy(update={"entropy_coef": 0.0})
        if not guard.rate_cuts:
            return settings
        delta = _ROLLBACK_SEQ_MASK_DELTA
        if settings.loss.seq_mask_delta is not None:
            delta = min(delta, settings.loss.seq_mask_delta)
        floor = EntropyFloor(nats=guard.entropy_floor) if guard.entropy_floor else None
        critic_rate = self._rate_factor * settings.critic.learning_rate
        rate = (
            # The automatic rate follows the square root of its target.
            {"target_kl": self._rate_factor**2 * settings.target_kl}
            if settings.learning_rate == "auto"
            else {"learning_rate": self._rate_factor * settings.learning_rate}
        )
        remedies = {
            **rate,
            "critic": settings.critic.model_copy(update={"learning_rate": critic_rate}),
            "loss": settings.loss.model_copy(update={"seq_mask_delta": delta}),
            "entropy_floor": settings.entropy_floor or floor,
        }
        return settings.model_copy(update=remedies)

    def validate_initial_policy(self, record: Record) -> None:
        """Validates the warm start into `record`, and keeps it as the best and the last good."""
        with timed(record, "validation"):
            result = self.validate()
            record |= _validation_metrics(result, "validation")
            self._save_as_best(result)
            self._save_as_last_good()
            self._update_best_parts(result)

    def reopen(self) -> list[Event]:
        """Does what was left out because the run had spent its budget, if that has been raised.

        Returns:
            The events for the next review to record.
        """
        state = self.state
        if self.is_budget_spent or not state.iteration:
            return []
        if state.ending and state.ending.kind == "stop" and self._may_roll_back:
            state.ending = None
            rollback = self._choose_response("The run had ended on a collapse.")
            self._restore_last_good()
            return [rollback]
        # A run that was shorter than `stall_iterations` was judged on fewer iterations.
        if state.ending and state.ending.kind != "stop" and not self._check_for_plateau()[1]:
            state.ending = None
        is_best = state.best.iteration == state.iteration
        if is_best and state.guard.last_good_checkpoint != state.iteration:
            self._save_as_last_good()
        return []

    def review(self, earlier: Sequence[Event] = ()) -> None:
        """Validates the latest iteration if needed, responds, and adds events to its record.

        Args:
            earlier: The events that `reopen` returned.
        """
        state, record = self.state, self.state.records[-1]
        plateau, ends_run = self._check_for_plateau()
        is_periodic = state.iteration > 1 and state.iteration % self.settings.validation.every == 0
        is_scheduled = is_periodic or ends_run or self.is_budget_spent
        may_validate_early = self._is_enabled and "collapse" not in state.guard.announced
        collapse = None
        if is_scheduled or (may_validate_early and should_validate_early(self._since_rollback)):
            with timed(record, "validation"):
                collapse = self._check_for_collapse(record, is_scheduled)

        events = list(earlier)
        if self._is_first_occurrence("nonfinite", bool(skipped := record.get("skipped_steps"))):
            events.append(Event("nonfinite", f"Skipped {skipped} steps: no finite gradient."))
        if collapse:
            events.append(collapse)
        if collapse and collapse.kind == "rollback":
            self._restore_last_good()
        elif collapse and collapse.kind == "stop":
            state.ending = collapse
        else:
            if (self._is_first_occurrence("plateau", bool(plateau)) or ends_run) and plateau:
                events.append(plateau)
            state.ending = plateau if ends_run else None
        if events:
            record[EVENTS] = list(map(asdict, events))
        state.reviewed = state.iteration

    def prune_checkpoints(self, keep: Collection[Path]) -> None:
        """Deletes outdated best and last good folders. Call it only after saving a checkpoint.

        Args:
            keep: The folders that the previous checkpoint needs, since that one is kept too.
        """
        for folder in (*self.folder.glob("best-*"), *self.folder.glob("anchor-*")):
            if self.ranks.is_main_process and folder not in (*self.required_folders, *keep):
                remove(folder)

    @property
    def _is_enabled(self) -> bool:
        return self.settings.guard.action != "off"

    @property
    def _may_intervene(self) -> bool:
        return self.settings.guard.action in ("stop", "rollback")

    @property
    def _may_roll_back(self) -> bool:
        settings = self.settings.guard
        has_rollbacks_left = self.state.guard.rollbacks != settings.max_rollbacks
        return settings.action == "rollback" and has_rollbacks_left and not self.is_budget_spent

    @property
    def _rate_factor(self) -> float:
        return self.settings.guard.rate_factor**self.state.guard.rate_cuts

    @property
    def _since_rollback(self) -> Records:
        return self.state.records[self.state.guard.rolled_back_at :]

    def _is_first_occurrence(self, condition: str, holds: bool) -> bool:
        """Is true when a condition starts to hold, so that it is reported once while it lasts."""
        known = self.state.guard.announced
        self.state.guard.announced = known | {condition} if holds else known - {condition}
        return holds and condition not in known and self._is_enabled

    def _check_for_plateau(self) -> tuple[Event | None, bool]:
        """Returns the plateau that the run is on, if any, and whether it ends the run."""
        settings, state = self.settings, self.state
        # During the filter's warm-up, flat groups are expected: they teach the format.
        start = max(state.guard.rolled_back_at, settings.filter.warmup)
        window = state.records[start:][-settings.stall_iterations :]
        if len(window) < min(settings.stall_iterations, settings.iterations):
            return None, False
        plateau = find_plateau(window, settings.guard.solved_success)
        is_solved = plateau is not None and plateau.kind == "solved"
        is_all_flat = all(record["flat_share"] == 1 for record in window)
        return plateau, is_all_flat or (is_solved and self._may_intervene)

    def _check_for_collapse(self, record: Record, is_scheduled: bool) -> Event | None:
        """Validates the policy, and returns the response to a new collapse.

        An unscheduled validation can trigger a rollback, but never updates the best checkpoint.
        A guard that never intervenes therefore leaves the exported model unchanged.
        """
        state, result, min_drop = self.state, self.validate(), self.settings.guard.min_drop
        finding = self._describe_drop(result, _LARGE_DROP_FACTOR * min_drop)
        drop = self._describe_drop(result, min_drop)
        # Healthy runs recover from small drops, so those must last for two scheduled validations.
        if is_scheduled and not self._is_first_occurrence("drop", bool(drop)):
            finding = drop
        if not finding and self._is_enabled and _has_no_finite_gradients(self._since_rollback):
            finding = "Collapse: no step has a finite gradient any more."
        # In the first record, the `validation_` keys already hold the warm start's result.
        prefix = "last_validation" if state.iteration == 1 else "validation"
        record |= _validation_metrics(result, prefix if is_scheduled or finding else "check")
        if is_scheduled and not (finding or drop):
            self._update_best_parts(result)
            if result.sort_key >= state.best.sort_key:
                self._save_as_best(result)
            if _is_as_good(state.best, result) and not self.is_budget_spent:
                self._save_as_last_good()
        if self._is_first_occurrence("collapse", bool(finding)) and finding:
            return self._choose_response(finding)
        return None

    def _describe_drop(self, result: ValidationResult, min_drop: float) -> str:
        """Describes the drop from the best validation, or that of each part of a mixture."""
        of_parts = " ".join(
            f"{_describe_regression(best, now, measure).removesuffix('.')} on the part '{name}'."
            for name, best in self.state.guard.best_by_env.items()
            if (now := result.by_env.get(name))
            and (measure := find_regression(best, now, min_drop))
        )
        if of_parts or not (measure := find_regression(self.state.best, result, min_drop)):
            return of_parts
        return _describe_regression(self.state.best, result, measure)

    def _update_best_parts(self, result: ValidationResult) -> None:
        bests = self.state.guard.best_by_env
        for name, now in result.by_env.items():
            if now.sort_key >= bests.get(name, now).sort_key:
                bests[name] = now

    def _choose_response(self, finding: str) -> Event:
        """Chooses between a warning, a stop and a rollback. It records a rollback's remedies."""
        settings, guard, records = self.settings.guard, self.state.guard, self.state.records
        decline = records[max(guard.last_good_checkpoint, guard.rolled_back_at) :]
        symptoms, advice = _describe_symptoms(decline), _ADVICE
        has_bonus = self.effective_settings().entropy_coef > 0
        if blames_bonus := has_bonus and has_entropy_risen_first(self._since_rollback):
            symptoms.insert(0, "the entropy doubled while the updates were still small")
            advice = _ENTROPY_ADVICE
        if symptoms:
            finding += f" On the way, {'; '.join(symptoms)}."
        if not self._may_intervene:
            return Event("collapse", f"{finding} {advice}")
        if not self._may_roll_back:
            tried = f" after {guard.rollbacks} rollbacks" if guard.rollbacks > 1 else ""
            return Event("stop", f"{finding} Stopped{tried}, with the best policy. {advice}")
        guard.rollbacks += 1
        guard.rolled_back_at = len(records)
        guard.announced = set()
        if blames_bonus:
            # A lower rate would only delay this collapse. Masking would drop the rows that
            # push back against the bonus.
            guard.is_entropy_bonus_off = True
            remedies = "no entropy bonus"
        else:
            guard.entropy_floor = _breached_entropy_floor(decline) or guard.entropy_floor
            floor = f", an entropy floor of {nats:.2g}" if (nats := guard.entropy_floor) else ""
            remedies = f"{self._rate_factor:.2g} of the learning rate{floor} and sequence masking"
        iteration = guard.last_good_checkpoint
        restored = f"iteration {iteration}" if iteration else "the warm start"
        return Event(
            "rollback",
            f"{finding} Restored {restored}, to go on with {remedies}. "
            f"That is rollback {guard.rollbacks} of at most {settings.max_rollbacks}.",
        )

    def _save_as_best(self, result: ValidationResult) -> None:
        self.state.best = result
        self.export(self.best_folder)

    def _save_as_last_good(self) -> None:
        state = self.state
        state.guard.last_good_checkpoint = state.iteration
        state.last_good_schedules = state.schedules.model_copy()
        if self.settings.guard.action == "rollback":
            with self.ranks.atomic_dir(self.last_good_folder) as draft:
                self.learner.save(draft)

    def _restore_last_good(self) -> None:
        self.learner.load(self.last_good_folder)
        # A part's best may be from an undone iteration, which the restored policy never reached.
        guard = self.state.guard
        for name, best in guard.best_by_env.items():
            if best.iteration > guard.last_good_checkpoint:
                guard.best_by_env[name] = self.state.best.by_env.get(name, best)
        self.state.schedules = self.state.last_good_schedules.model_copy()


# Rules on validation results


def find_regression(
    before: ValidationResult, after: ValidationResult, min_drop: float
) -> Measure | None:
    """Returns the measure that collapsed between two validations, if any.

    Nothing counts as a collapse while success rises.

    Args:
        before: The result to compare with, usually the best so far.
        after: The later result, on the same tasks.
        min_drop: The smallest drop that counts, in success or as a share of the rewards' range.
    """
    success, reward = _paired_drop(before, after, "success"), _paired_drop(before, after, "reward")
    if success.size < 0:
        return None
    # A weak policy may have less success than `min_drop` to lose.
    if success.exceeds(min(min_drop, _WEAK_POLICY_DROP_SHARE * before.mean("success"))):
        return "success"
    if reward.exceeds(min_drop * reward.value_range):
        return "reward"
    valid_format = _paired_drop(before, after, "valid_format")
    if reward.size >= 0 and valid_format.exceeds(_COLLAPSE_FORMAT_DROP):
        return "valid_format"
    return None


class _Drop(NamedTuple):
    size: float
    standard_error: float
    value_range: float

    def exceeds(self, minimum: float) -> bool:
        return self.size > max(minimum, _COLLAPSE_STANDARD_ERRORS * self.standard_error)


def _paired_drop(before: ValidationResult, after: ValidationResult, measure: Measure) -> _Drop:
    pairs = [
        (measures[measure], after.by_task[task][measure])
        for task, measures in before.by_task.items()
        if task in after.by_task
    ]
    if not pairs:
        return _Drop(0.0, 0.0, 0.0)
    value_range = max(map(max, pairs)) - min(map(min, pairs)) if measure == "reward" else 1.0
    drops = [earlier - later for earlier, later in pairs]
    # One pseudo-observation in each direction keeps the error above zero with few tasks.
    variance = pvariance([*drops, value_range, -value_range])
    return _Drop(fmean(drops), math.sqrt(variance / (len(drops) + 2)), value_range)


def _is_as_good(best: ValidationResult, result: ValidationResult) -> bool:
    drops = (_paired_drop(best, result, "success"), _paired_drop(best, result, "reward"))
    return all(drop.size <= _GOOD_STANDARD_ERRORS * drop.standard_error for drop in drops)


def _describe_regression(best: ValidationResult, result: ValidationResult, measure: Measure) -> str:
    spec = ".3g" if measure == "reward" else ".1%"
    when = f"at iteration {best.iteration}" if best.iteration else "at the warm start"
    return (
        f"Collapse: validation {measure.replace('_', ' ')} fell from "
        f"{best.mean(measure):{spec}} {when} to {result.mean(measure):{spec}}."
    )


def _validation_metrics(result: ValidationResult, prefix: str) -> Record:
    own = {f"{prefix}_success": result.mean("success"), f"{prefix}_reward": result.mean("reward")}
    for name, part in result.by_env.items():
        own |= part_metrics(name, _validation_metrics(part, prefix))
    return own


# Rules on training metrics


def should_validate_early(records: Records) -> bool:
    """Returns whether the last record looks bad enough to validate ahead of the schedule."""
    *earlier, last = records[-_RECENT_ITERATIONS - 1 :]
    if last.get("skipped_steps") or last["diverged_share"]:
        return True
    usual_kl = median([abs(record.get("kl_old", 0.0)) for record in earlier] or [0.0])
    if abs(last.get("kl_old", 0.0)) > max(_LARGE_KL, _KL_JUMP_FACTOR * usual_kl):
        return True
    if not earlier:
        return False
    success, valid = (fmean(each[name] for each in earlier) for name in ("success", "valid_format"))
    # A group's episodes use the same task and environment seed, so the sample size is in groups.
    standard_error = math.sqrt(success * (1 - success) / last["groups_sampled"])
    max_dip = max(_SUCCESS_DIP_STANDARD_ERRORS * standard_error, _SUCCESS_DIP)
    return bool(success - last["success"] > max_dip or valid - last["valid_format"] > _FORMAT_DIP)


def find_plateau(records: Records, solved_success: float) -> Event | None:
    """Returns a `solved` or `stall` event if most groups in these records are flat.

    High success alone does not count as solved: while returns differ, there is more to learn.
    """
    success, flat = (mean(each[name] for each in records) for name in ("success", "flat_share"))
    share = "No group" if flat == 1 else f"Only {1 - flat:.0%} of the groups"
    finding = f"{share} had episodes of different return in the last {len(records)} iterations"
    if success >= solved_success and flat >= _FLAT_SHARE_WHEN_SOLVED:
        tasks = "all tasks" if success == 1 else f"{success:.1%} of the tasks"
        return Event("solved", f"{finding}: {tasks} succeed. Use harder tasks to go further.")
    # Failures in groups that are not flat still give a gradient.
    has_few_flat_failures = flat - success < _FAILING_SHARE_WHEN_STALLED
    if flat < 1 and (flat < _FLAT_SHARE_WHEN_STALLED or has_few_flat_failures):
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


def _has_no_finite_gradients(records: Records) -> bool:
    last = records[-_NONFINITE_ITERATIONS:]
    skipped = [each for each in last if each.get("skipped_steps") and not each["optimizer_steps"]]
    return len(skipped) == _NONFINITE_ITERATIONS


def has_entropy_risen_first(records: Records) -> bool:
    """Returns whether the entropy ends at over twice its first value, and got there in small steps.

    Too large an update also raises the entropy, but then the KL is large as the rise begins.
    """
    updates = [record for record in records if "entropy" in record]
    if not updates:
        return False
    limit = _ENTROPY_RISE_FACTOR * updates[0]["entropy"]
    risen = len(list(takewhile(lambda record: record["entropy"] > limit, reversed(updates))))
    onset = updates[-risen - 1 :][:2]
    return risen > 0 and all(abs(record.get("kl_old", 0.0)) <= _LARGE_KL for record in onset)


def _breached_entropy_floor(records: Records) -> float | None:
    """Returns half of the first entropy, if the last entropy is below that."""
    if not (entropies := [record["entropy"] for record in records if "entropy" in record]):
        return None
    floor: float = _ENTROPY_FLOOR_SHARE * entropies[0]
    return floor if entropies[-1] < floor else None


def _describe_symptoms(records: Records) -> list[str]:
    """Lists what went wrong between the first record and the last."""
    first, last = records[0], records[-1]
    symptoms = []
    if skipped := sum(record.get("skipped_steps", 0) for record in records):
        symptoms.append(f"{skipped} steps had a gradient that was not finite")
    if last["diverged_share"]:
        symptoms.append("the logits ceased to be finite")
    if (kl := max(abs(record.get("kl_old", 0.0)) for record in records)) > _LARGE_KL:
        symptoms.append(f"updates left the policy that collected their data (KL {kl:.2g})")
    if first["valid_format"] - last["valid_format"] > _FORMAT_DIP:
        before, after = first["valid_format"], last["valid_format"]
        symptoms.append(f"valid replies fell from {before:.0%} to {after:.0%}")
    if _breached_entropy_floor(records):
        symptoms.append("the entropy fell by more than half")
    if last["flat_share"] - first["flat_share"] > _FLAT_SHARE_RISE:
        symptoms.append(f"{last['flat_share']:.0%} of the groups had become flat")
    return symptoms
