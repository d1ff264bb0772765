"""The one RL loop. Every method is a set of its settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from trimtab.algorithms.filters import Batch, fill_batch, is_flat, keep_varied
from trimtab.algorithms.switches import SwitchState
from trimtab.episodes import Group, StopReason, Task, episodes_of, turns_of
from trimtab.evaluation.overlap import observation_hashes
from trimtab.evaluation.results import evaluate
from trimtab.files import atomically, remove
from trimtab.hashing import derive_seed
from trimtab.policy.codec import ChatCodec
from trimtab.reporting import SILENT, Reporter
from trimtab.rollout.loop import Rollouts
from trimtab.rollout.players import ModelActor
from trimtab.rollout.sampler import Sampler
from trimtab.stability.diagnostics import echo_trap_signs, explain_stall, rollout_metrics
from trimtab.stability.reasoning import template_metrics, thoughts_of
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.learner import Learner, Record, timed
from trimtab.training.settings import RlSettings
from trimtab.training.shuffling import index_at


class RlState(BaseModel):
    """With the weights and the optimiser, all that a run needs to go on as if never stopped."""

    iteration: int = 0
    """How many iterations are finished, which is also the policy's version."""
    task_cursor: int = 0
    flat_iterations: int = 0
    best_iteration: int = 0
    best_success: float = -1.0
    switches: SwitchState = SwitchState()
    records: list[Record] = []
    observations: set[int] = set()


@dataclass
class RlLoop:
    settings: RlSettings
    seed: int
    rollouts: Rollouts
    train_tasks: Sequence[Task]
    validation_tasks: Sequence[Task]
    codec: ChatCodec
    sampler: Sampler
    learner: Learner
    checkpoints: Checkpoints
    export: Callable[[Path], None]
    """Writes the current policy to a folder."""
    reporter: Reporter = SILENT

    def run(self, state: RlState) -> None:
        """Trains from `state` to the end. `best_folder(state)` then holds the best policy."""
        total = self.settings.iterations
        self.reporter.progress("rl", state.iteration, total)
        while not self._is_over(state):
            record = self._iterate(state)
            state.records.append(record)
            if self.checkpoints.is_due or self._is_over(state):
                self._checkpoint(state)
            self.reporter.record(state.iteration, record)
            note = f"success {record['success']:.0%}, best validation {state.best_success:.0%}"
            self.reporter.progress("rl", state.iteration, total, note)

    def best_folder(self, state: RlState) -> Path:
        return self.checkpoints.folder / f"best-{state.best_iteration}"

    def stall(self, state: RlState) -> str | None:
        """Why the run has nothing to learn from, if that is so."""
        if state.flat_iterations < min(self.settings.stall_iterations, self.settings.iterations):
            return None
        flat = state.records[-state.flat_iterations :]
        return explain_stall(sum(record["success"] for record in flat) / len(flat), len(flat))

    def _is_over(self, state: RlState) -> bool:
        stalled = state.flat_iterations >= self.settings.stall_iterations
        return stalled or state.iteration >= self.settings.iterations

    def _iterate(self, state: RlState) -> Record:
        settings, limits = self.settings, self.rollouts.limits
        record: Record = {"iteration": state.iteration + 1}
        if state.iteration == 0:
            with timed(record, "validation"):
                record |= self._validate(state)
        with timed(record, "rollout"):
            batch = self._collect(state)
        record |= rollout_metrics(batch.sampled, settings.filter.tolerance)
        with timed(record, "diagnostics"):
            record |= self._measure_reasoning(state, batch)
        shuffle = derive_seed(self.seed, "minibatches", state.iteration)
        record |= self.learner.learn(
            batch, settings, limits, state.switches, state.iteration, shuffle
        )
        record |= _account(batch, settings.filter.tolerance)
        record |= echo_trap_signs([*state.records, record])
        self._advance(state, batch)
        if self._is_over(state) or (
            state.iteration > 1 and state.iteration % settings.validation.every == 0
        ):
            with timed(record, "validation"):
                # The first record's own keys belong to the warm start.
                prefix = "last_" if state.iteration == 1 else ""
                record |= {prefix + key: value for key, value in self._validate(state).items()}
        return record

    def _collect(self, state: RlState) -> Batch:
        settings = self.settings
        actor = self._actor(state, self.rollouts.limits.temperature)

        def roll_out(round_: int) -> list[Group]:
            tasks = self._next_tasks(state)
            seed = derive_seed(self.seed, "rollout", state.iteration, round_)
            return self.rollouts.play(actor, tasks, settings.group_size, seed)

        rules = settings.filter
        name = rules.name if state.iteration >= rules.warmup else "none"
        if name == "variance":
            return keep_varied(roll_out(0), rules, settings.advantage)
        rounds = rules.max_rounds if name == "dynamic" else 1
        return fill_batch(roll_out, settings.groups * settings.online_k, rounds, rules.tolerance)

    def _measure_reasoning(self, state: RlState, batch: Batch) -> Record:
        settings, turns = self.settings.diagnostics, turns_of(episodes_of(batch.sampled))
        thoughts = thoughts_of(turns, self.codec)
        record = {"reasoning_tokens": sum(len(each.ids) for each in thoughts) / max(len(turns), 1)}
        if settings.reasoning_every and state.iteration % settings.reasoning_every == 0:
            sizes = settings.reasoning_prompts, settings.reasoning_samples
            seed = derive_seed(self.seed, "reasoning", state.iteration)
            record |= template_metrics(thoughts, self.learner.engine.scorer, *sizes, seed)
        return record

    def _next_tasks(self, state: RlState) -> list[Task]:
        tasks, start = self.train_tasks, state.task_cursor
        state.task_cursor += self.settings.groups * self.settings.online_k
        return [
            tasks[index_at(at, len(tasks), self.seed)] for at in range(start, state.task_cursor)
        ]

    def _advance(self, state: RlState, batch: Batch) -> None:
        state.iteration += 1
        state.observations |= observation_hashes(episodes_of(batch.kept))
        # During the filter's warm-up, flat groups are expected: they teach the format.
        rules = self.settings.filter
        is_all_flat = all(is_flat(group, rules.tolerance) for group in batch.sampled)
        stuck = is_all_flat and state.iteration > rules.warmup
        state.flat_iterations = state.flat_iterations + 1 if stuck else 0

    def _validate(self, state: RlState) -> Record:
        settings = self.settings.validation
        results = evaluate(
            self.rollouts,
            self._actor(state, settings.temperature),
            self.validation_tasks,
            settings.episodes_per_task,
            derive_seed(self.seed, "validation"),
        )
        self.reporter.episodes(f"validation-{state.iteration:04d}", results.episodes)
        if results.success >= state.best_success:
            state.best_iteration, state.best_success = state.iteration, results.success
            with atomically(self.best_folder(state)) as draft:
                self.export(draft)
        return {"validation_success": results.success}

    def _actor(self, state: RlState, temperature: float) -> ModelActor:
        # Even if the weights stand: a warm cache rounds differently from a resumed run's cold one.
        self.sampler.sync(state.iteration)
        return ModelActor(self.codec, self.sampler, self.rollouts.limits, temperature)

    def _checkpoint(self, state: RlState) -> None:
        self.checkpoints.save(state.iteration, self.learner, state)
        for folder in self.checkpoints.folder.glob("best-*"):
            if folder != self.best_folder(state):
                remove(folder)


def _account(batch: Batch, tolerance: float) -> Record:
    """What became of the groups and tokens. The update accounts for those that reached it."""
    flat = [group for group in batch.dropped if is_flat(group, tolerance)]
    surplus = [group for group in batch.dropped if not is_flat(group, tolerance)]
    kept, padded = episodes_of(batch.kept), sum(is_flat(group, tolerance) for group in batch.kept)
    broken = [episode for group in batch.sampled for episode in group.errors]
    tokens = {
        "tokens_sampled": episodes_of(batch.sampled) + broken,
        "tokens_dropped_flat": episodes_of(flat),
        "tokens_dropped_surplus": episodes_of(surplus),
        "tokens_dropped_error": broken,
        "tokens_dropped_void": [each for each in kept if each.stop_reason is StopReason.VOID],
    }
    return {
        "rounds": batch.rounds,
        "groups_sampled": len(batch.sampled),
        "groups_kept": len(batch.kept) - padded,
        "groups_padded": padded,
        **{name: sum(each.sampled_tokens for each in which) for name, which in tokens.items()},
    }
