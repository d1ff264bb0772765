"""The one RL loop. Every method is a set of its settings."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trimtab.algorithms.filters import Batch
from trimtab.episodes import Task, episodes_of, turns_of
from trimtab.errors import TransientError
from trimtab.evaluation.overlap import observation_hashes
from trimtab.evaluation.results import evaluate
from trimtab.hashing import derive_seed
from trimtab.policy.codec import ChatCodec
from trimtab.reporting import SILENT, Reporter
from trimtab.rollout.loop import Rollouts
from trimtab.rollout.players import ModelActor, Resigning
from trimtab.rollout.sampler import Sampler
from trimtab.stability.diagnostics import echo_trap_signs, rollout_metrics
from trimtab.stability.events import events_of
from trimtab.stability.reasoning import template_metrics, thoughts_of
from trimtab.stability.standing import Standing
from trimtab.training.accounting import account, env_steps, policy_lags
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.collector import Collector
from trimtab.training.learner import Learner, timed
from trimtab.training.settings import RlSettings
from trimtab.training.state import Record, RlState
from trimtab.training.supervisor import Supervisor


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

    def run(self, state: RlState) -> Path:
        """Trains from `state` to the end, and gives the folder of the best policy."""
        supervisor, collector = self.staff(state)
        self._show_progress(state)
        try:
            with closing(collector):
                self._train(state, supervisor, collector)
        except TransientError:
            # All ranks learn of a lost server at the same point, and never within an update.
            if state.iteration:
                self.checkpoints.save(state.iteration, self.learner, state)
            raise
        return supervisor.best_folder

    def staff(self, state: RlState) -> tuple[Supervisor, Collector]:
        validate, folder = partial(self._validate, state), self.checkpoints.folder
        supervisor = Supervisor(
            self.settings, state, self.learner, folder, validate, self.export, self.rollouts.ranks
        )
        actor = self._actor(self.rollouts.limits.temperature)
        return supervisor, Collector(
            self.settings, self.seed, self.rollouts, self.train_tasks, actor
        )

    def _train(self, state: RlState, supervisor: Supervisor, collector: Collector) -> None:
        def is_over() -> bool:
            is_judged = state.reviewed == state.iteration
            return is_judged and (bool(state.ending) or supervisor.is_budget_spent)

        needed = supervisor.needed
        while not is_over():
            if state.reviewed == state.iteration:
                self.iterate(state, supervisor, collector)
            supervisor.review()
            if self.checkpoints.is_due or is_over():
                self.checkpoints.save(state.iteration, self.learner, state)
                supervisor.tidy(spared=needed)
                needed = supervisor.needed
            self._report(state)

    def iterate(self, state: RlState, supervisor: Supervisor, collector: Collector) -> None:
        settings, limits = supervisor.settings_now(), self.rollouts.limits
        record: Record = {"iteration": state.iteration + 1}
        if state.iteration == 0:
            supervisor.meet_warm_start(record)
        with timed(record, "sync"):
            # Even if the weights stand: a warm cache rounds otherwise than a resumed run's.
            self.sampler.sync(state.iteration)
        with timed(record, "rollout"):
            batch, stale, cursor = collector.take(state)
            if not settings.max_staleness:
                self.sampler.rest()
        record |= rollout_metrics(batch.sampled, settings.filter.tolerance) | {
            **self.sampler.measured,
            **policy_lags(batch, state.iteration, settings.max_staleness),
        }
        with timed(record, "diagnostics"):
            record |= self._measure_reasoning(state, batch)
        shuffle = derive_seed(self.seed, "minibatches", state.iteration)
        is_on_policy = self.sampler.is_exact and not settings.max_staleness
        record |= self.learner.learn(
            batch, settings, limits, state.switches, state.iteration, shuffle, is_on_policy
        )
        record |= account(batch, stale, settings.filter.tolerance)
        record |= echo_trap_signs([*state.records, record])
        state.iteration, state.task_cursor = state.iteration + 1, cursor
        state.env_steps += env_steps(batch.sampled + stale)
        state.observations |= observation_hashes(episodes_of(batch.kept))
        record |= {"env_steps": state.env_steps, "learning_rate": settings.learning_rate}
        # JSON cannot hold what a diverged policy measures.
        state.records.append({name: each for name, each in record.items() if math.isfinite(each)})

    def _report(self, state: RlState) -> None:
        record = state.records[-1]
        self.reporter.record(state.iteration, record)
        for iteration, event in events_of([record]):
            self.reporter.message(f"Iteration {iteration}: {event.text}")
        note = f"success {record['success']:.0%}, best validation {state.best.mean('success'):.0%}"
        self._show_progress(state, note)

    def _show_progress(self, state: RlState, note: str = "") -> None:
        if steps := self.settings.env_steps:
            self.reporter.progress("rl", min(state.env_steps, steps), steps, note)
        else:
            self.reporter.progress("rl", state.iteration, self.settings.iterations, note)

    def _measure_reasoning(self, state: RlState, batch: Batch) -> Record:
        settings, turns = self.settings.diagnostics, turns_of(episodes_of(batch.sampled))
        thoughts = thoughts_of(turns, self.codec)
        record = {"reasoning_tokens": sum(len(each.ids) for each in thoughts) / max(len(turns), 1)}
        if settings.reasoning_every and state.iteration % settings.reasoning_every == 0:
            sizes = settings.reasoning_prompts, settings.reasoning_samples
            seed = derive_seed(self.seed, "reasoning", state.iteration)
            record |= template_metrics(thoughts, self.learner.engine.scorer, *sizes, seed)
        return record

    def _validate(self, state: RlState) -> Standing:
        settings = self.settings.validation
        self.sampler.sync(state.iteration)
        results = evaluate(
            self.rollouts,
            self._actor(settings.temperature),
            self.validation_tasks,
            settings.episodes_per_task,
            derive_seed(self.seed, "validation"),
        )
        self.reporter.episodes(f"validation-{state.iteration:04d}", results.episodes)
        return Standing.of(results.groups, state.iteration)

    def _actor(self, temperature: float) -> Resigning:
        return Resigning(ModelActor(self.codec, self.sampler, self.rollouts.limits, temperature))
