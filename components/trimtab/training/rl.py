"""The one RL loop. Every method is a set of its settings."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from trimtab.algorithms.filters import RolloutBatch
from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.episodes import Task, episodes_of, turns_of
from trimtab.errors import TransientError
from trimtab.evaluation.contamination import observation_hashes
from trimtab.evaluation.results import evaluate
from trimtab.inference.base import Sampler
from trimtab.rollout.actors import DivergenceSafeActor, ModelActor
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import EpisodeSource
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.collector import RolloutCollector
from trimtab.training.guard import CollapseGuard
from trimtab.training.learner import Learner
from trimtab.training.metrics import (
    echo_trap_signs,
    env_steps,
    extract_reasoning,
    policy_lags,
    rollout_metrics,
    template_metrics,
    timed,
    token_accounting,
)
from trimtab.training.settings import RLSettings
from trimtab.training.state import Record, RLState, ValidationResult, events_of
from trimtab.utils.hashing import derive_seed


class RLTrainer:
    """Repeats rollout, filtering, advantage estimation and the policy update."""

    def __init__(
        self,
        *,
        settings: RLSettings,
        limits: RolloutSettings,
        seed: int,
        source: EpisodeSource,
        train_tasks: Sequence[Task],
        validation_tasks: Sequence[Task],
        chat_tokenizer: ChatTokenizer,
        sampler: Sampler,
        learner: Learner,
        checkpoints: Checkpoints,
        export: Callable[[Path], None],
        state: RLState,
        callback: Callback = NO_CALLBACK,
    ) -> None:
        """`export` writes the current policy to a folder. `state` is updated in place."""
        self.settings, self.limits, self.seed, self.state = settings, limits, seed, state
        self.source, self.validation_tasks = source, validation_tasks
        self.chat_tokenizer, self.sampler, self.learner = chat_tokenizer, sampler, learner
        self.checkpoints, self.export, self.callback = checkpoints, export, callback
        self.guard = CollapseGuard(
            settings, state, learner, checkpoints.folder, self._validate, export, checkpoints.ranks
        )
        actor = self._actor(limits.temperature)
        self.collector = RolloutCollector(settings, seed, source, train_tasks, actor)

    def train(self) -> Path:
        """Trains until the budget or the guard ends it, and returns the best policy's folder."""
        self._show_progress()
        try:
            with closing(self.collector):
                self._train()
        except TransientError:
            # All ranks learn of a lost server at the same point, and never within an update.
            if self.state.iteration:
                self.checkpoints.save(self.state.iteration, self.learner, self.state)
            raise
        return self.guard.best_folder

    def _train(self) -> None:
        state = self.state

        def is_over() -> bool:
            is_judged = state.reviewed == state.iteration
            return is_judged and (bool(state.ending) or self.guard.is_budget_spent)

        needed = self.guard.required_folders
        while not is_over():
            if state.reviewed == state.iteration:
                self.step()
            self.guard.review()
            if self.checkpoints.is_due or is_over():
                self.checkpoints.save(state.iteration, self.learner, state)
                self.guard.prune_checkpoints(keep=needed)
                needed = self.guard.required_folders
            self._report()

    def step(self) -> None:
        state = self.state
        settings, limits = self.guard.effective_settings(), self.limits
        record: Record = {"iteration": state.iteration + 1}
        if state.iteration == 0:
            self.guard.validate_initial_policy(record)
        with timed(record, "sync"):
            # Even if the weights stand: a warm cache rounds otherwise than a resumed run's.
            self.sampler.update_weights(state.iteration)
        with timed(record, "rollout"):
            batch, stale, cursor = self.collector.take(state)
            if not settings.max_staleness:
                self.sampler.sleep()
        record |= rollout_metrics(batch.sampled, settings.filter.tolerance) | {
            **self.sampler.metrics,
            **policy_lags(batch, state.iteration, settings.max_staleness),
        }
        with timed(record, "diagnostics"):
            record |= self._measure_reasoning(batch)
        shuffle = derive_seed(self.seed, "minibatches", state.iteration)
        is_on_policy = self.sampler.is_exact and not settings.max_staleness
        record |= self.learner.update(
            batch, settings, limits, state.schedules, state.iteration, shuffle, is_on_policy
        )
        record |= token_accounting(batch, stale, settings.filter.tolerance)
        record |= echo_trap_signs([*state.records, record])
        state.iteration, state.task_cursor = state.iteration + 1, cursor
        state.env_steps += env_steps(batch.sampled + stale)
        state.observations |= observation_hashes(episodes_of(batch.kept))
        record |= {"env_steps": state.env_steps, "learning_rate": settings.learning_rate}
        # JSON cannot hold what a diverged policy measures.
        state.records.append({name: each for name, each in record.items() if math.isfinite(each)})

    def _report(self) -> None:
        state = self.state
        record = state.records[-1]
        self.callback.on_log("rl", state.iteration, record)
        for iteration, event in events_of([record]):
            self.callback.on_message(f"Iteration {iteration}: {event.text}")
        note = f"success {record['success']:.0%}, best validation {state.best.mean('success'):.0%}"
        self._show_progress(note)

    def _show_progress(self, note: str = "") -> None:
        state = self.state
        if steps := self.settings.env_steps:
            self.callback.on_progress("rl", min(state.env_steps, steps), steps, note)
        else:
            self.callback.on_progress("rl", state.iteration, self.settings.iterations, note)

    def _measure_reasoning(self, batch: RolloutBatch) -> Record:
        state = self.state
        settings, turns = self.settings.diagnostics, turns_of(episodes_of(batch.sampled))
        thoughts = extract_reasoning(turns, self.chat_tokenizer)
        record = {"reasoning_tokens": sum(len(each.ids) for each in thoughts) / max(len(turns), 1)}
        if settings.reasoning_every and state.iteration % settings.reasoning_every == 0:
            sizes = settings.reasoning_prompts, settings.reasoning_samples
            seed = derive_seed(self.seed, "reasoning", state.iteration)
            record |= template_metrics(thoughts, self.learner.engine.logprob_model, *sizes, seed)
        return record

    def _validate(self) -> ValidationResult:
        state = self.state
        settings = self.settings.validation
        self.sampler.update_weights(state.iteration)
        results = evaluate(
            self.source,
            self._actor(settings.temperature),
            self.validation_tasks,
            settings.episodes_per_task,
            derive_seed(self.seed, "validation"),
        )
        self.callback.on_episodes(f"validation-{state.iteration:04d}", results.episodes)
        return ValidationResult.of(results.groups, state.iteration)

    def _actor(self, temperature: float) -> DivergenceSafeActor:
        return DivergenceSafeActor(
            ModelActor(self.chat_tokenizer, self.sampler, self.limits, temperature)
        )
