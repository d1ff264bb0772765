"""Between iterations: validates, keeps the best policy, and does what the guard decides."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from trimtab.algorithms.settings import EntropyFloor
from trimtab.files import remove
from trimtab.ranks import Ranks
from trimtab.stability.events import EVENTS, Event
from trimtab.stability.guard import MASK_DELTA, Guard, describe_fall
from trimtab.stability.plateaus import find_plateau
from trimtab.stability.signs import cannot_step, looks_wrong
from trimtab.stability.standing import Standing
from trimtab.training.learner import Learner, timed
from trimtab.training.settings import RlSettings
from trimtab.training.state import Record, RlState


@dataclass(frozen=True)
class Supervisor:
    settings: RlSettings
    state: RlState
    learner: Learner
    folder: Path
    validate: Callable[[], Standing]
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

    def settings_now(self) -> RlSettings:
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

    def meet_warm_start(self, record: Record) -> None:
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
        if is_due or (is_suspect and looks_wrong(recent)):
            with timed(record, "validation"):
                collapse = self._examine(record, is_due)
        if guard.is_news("nonfinite", bool(skipped := record.get("skipped_steps"))):
            events.append(Event("nonfinite", f"Skipped {skipped} steps: no finite gradient."))
        if collapse and guard.acts:
            events.append(collapse)
            self._act_on(collapse)
        else:
            events += filter(None, [collapse])
            if (guard.is_news("plateau", bool(plateau)) or ends) and plateau:
                events.append(plateau)
            state.ending = plateau if ends else None
        if events:
            record[EVENTS] = list(map(asdict, events))
        state.reviewed = state.iteration

    def tidy(self, spared: Collection[Path]) -> None:
        """Only after a checkpoint. `spared` is what the one before it needs."""
        for folder in (*self.folder.glob("best-*"), *self.folder.glob("anchor-*")):
            if self.ranks.is_leader and folder not in (*self.needed, *spared):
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
        fallen = state.best.fall_to(now, self.settings.guard.min_drop * (1 if is_due else 2))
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
        if guard.is_news("collapse", bool(finding)) and finding:
            return guard.respond(finding, state.records, can_go_on=not self.is_budget_spent)
        return None

    def _act_on(self, collapse: Event) -> None:
        if collapse.kind == "rollback":
            self.learner.load(self.anchor_folder)
            self.state.switches = self.state.switches_at_anchor.model_copy()
        else:
            self.state.ending = collapse

    def _keep_as_best(self, standing: Standing) -> None:
        self.state.best = standing
        self.export(self.best_folder)

    def _keep_as_anchor(self) -> None:
        state = self.state
        state.guard.anchor, state.switches_at_anchor = state.iteration, state.switches.model_copy()
        if self.settings.guard.action == "rollback":
            with self.ranks.filling(self.anchor_folder) as draft:
                self.learner.save(draft)


def _measures(standing: Standing, name: str) -> Record:
    return {f"{name}_success": standing.mean("success"), f"{name}_reward": standing.mean("reward")}
