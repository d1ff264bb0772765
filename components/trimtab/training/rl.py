"""The RL training loop, which all methods share. They differ only in their settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from trimtab.algorithms.filters import RolloutBatch, skip_certain_turns
from trimtab.algorithms.reward_scales import multiply_rewards, reward_factors, reward_scales
from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.episodes import Group, Task, by_part, episodes_of, turns_of
from trimtab.errors import TransientError
from trimtab.evaluation.contamination import observation_hashes
from trimtab.evaluation.results import evaluate
from trimtab.inference.base import Sampler
from trimtab.rollout.actors import DivergenceSafeActor, ModelActor, Part
from trimtab.rollout.groups import describe_first_error
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import Actor, EpisodeSource
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.collector import CollectedBatch, RolloutCollector
from trimtab.training.guard import CollapseGuard
from trimtab.training.learner import Learner
from trimtab.training.metrics import (
    echo_trap_signs,
    env_steps,
    extract_reasoning,
    few_peers_warning,
    policy_lags,
    rollout_metrics,
    template_metrics,
    timed,
    token_accounting,
)
from trimtab.training.reward_hacking import latest_warnings
from trimtab.training.settings import RLSettings
from trimtab.training.state import (
    Record,
    RLState,
    ValidationResult,
    events_of,
    latest_by_part,
    part_metrics,
)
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
        parts: Mapping[str, Part] | None = None,
        expert: Actor | None = None,
    ) -> None:
        """Assembles the trainer. `Builder.rl_trainer` builds these parts from a run's settings.

        Args:
            settings: The `rl` section.
            limits: The `rollout` section.
            seed: The seed from which every random draw is derived.
            source: Produces the episodes, for training and for validation.
            train_tasks: The tasks to roll out.
            validation_tasks: The tasks that select the best checkpoint.
            chat_tokenizer: Encodes the policy's prompts and decodes its replies.
            sampler: Samples the policy's replies.
            learner: Updates the policy and any critic.
            checkpoints: Where the run saves.
            export: Writes the current policy to a Hugging Face folder.
            state: A new or restored state, which is updated in place.
            callback: Receives the metrics, progress, messages and validation episodes.
            parts: The tokenizer, limits and weight of each part, if the source is a mixture.
            expert: Plays the tasks on which a whole group failed, for `replay.expert`.
        """
        self.parts = parts or {}
        self._players_with_errors: set[str] = set()
        self._has_expert_played = False
        self.settings, self.limits, self.seed, self.state = settings, limits, seed, state
        self.source, self.validation_tasks = source, validation_tasks
        self.chat_tokenizer, self.sampler, self.learner = chat_tokenizer, sampler, learner
        self.checkpoints, self.export, self.callback = checkpoints, export, callback
        self.guard = CollapseGuard(
            settings, state, learner, checkpoints.folder, self._validate, export, checkpoints.ranks
        )
        actor = self._actor(limits.temperature)
        weights = {name: part.weight for name, part in self.parts.items()}
        self.collector = RolloutCollector(
            settings, seed, source, train_tasks, actor, weights, expert
        )

    def train(self) -> Path:
        """Trains until the budget is spent or the guard ends the run.

        Returns:
            The Hugging Face folder of the policy that was best on validation.
        """
        self._show_progress()
        try:
            with closing(self.collector):
                self._run_iterations()
        except TransientError:
            # Saving is safe: all ranks see a lost server at the same point, never within an update.
            if self.state.iteration:
                self.checkpoints.save(self.state.iteration, self.learner, self.state)
            raise
        return self.guard.best_folder

    def step(self) -> None:
        """Runs one iteration, and appends its metrics to `state.records`."""
        settings = self.guard.effective_settings()
        record: Record = {"iteration": self.state.iteration + 1}
        if self.state.iteration == 0:
            self.state.schedules.planned_iterations = settings.iterations
            self.guard.validate_initial_policy(record)
        self._sync_sampler(record)
        collected = self._collect_rollouts(record)
        self._measure_rollouts(collected.batch, record)
        self._update_models(collected.batch, settings, record)
        self._finish_iteration(collected, settings, record)

    def _run_iterations(self) -> None:
        state = self.state
        previously_required = self.guard.required_folders
        events = self.guard.reopen()
        self._explain_new_budget()
        while not self._is_finished:
            # A run that stopped during validation resumes with the review.
            if state.reviewed == state.iteration:
                self.step()
            self.guard.review(events)
            events = []
            if self.checkpoints.is_due or self._is_finished:
                self.checkpoints.save(state.iteration, self.learner, state)
                self.guard.prune_checkpoints(keep=previously_required)
                previously_required = self.guard.required_folders
            self._log_iteration()

    def _explain_new_budget(self) -> None:
        state, clip, say = self.state, self.settings.growing_clip, self.callback.on_message
        planned = state.schedules.planned_iterations or self.settings.iterations
        if state.ending and not self.guard.is_budget_spent:
            say(
                f"The guard ended this run after iteration {state.iteration}, and a larger budget "
                f"does not change that. {state.ending.text}"
            )
        elif clip and not clip.iterations and planned != self.settings.iterations:
            say(f"rl.growing_clip keeps its schedule, which was set for {planned} iterations.")

    @property
    def _is_finished(self) -> bool:
        is_reviewed = self.state.reviewed == self.state.iteration
        return is_reviewed and (bool(self.state.ending) or self.guard.is_budget_spent)

    def _sync_sampler(self, record: Record) -> None:
        # Sync even when the weights are unchanged. That empties the KV cache, whose contents
        # affect rounding, so a resumed run samples exactly what an uninterrupted one would.
        with timed(record, "sync"):
            self.sampler.update_weights(self.state.iteration)

    def _collect_rollouts(self, record: Record) -> CollectedBatch:
        with timed(record, "rollout"):
            collected = self.collector.next_batch(self.state)
            if not self.settings.max_staleness:
                self.sampler.sleep()
        self._report_first_errors(collected.batch)
        self._report_expert_failure(collected.batch)
        return collected

    def _report_first_errors(self, batch: RolloutBatch) -> None:
        for player, groups in (("policy", batch.sampled), ("expert", batch.expert)):
            errors = [episode for group in groups for episode in group.errors]
            if errors and player not in self._players_with_errors:
                self._players_with_errors.add(player)
                self.callback.on_message(
                    f"Iteration {self.state.iteration + 1}: {len(errors)} of the {player}'s "
                    "episodes ended in an error. They and any later ones are left out. "
                    f"{describe_first_error(errors)}"
                )

    def _report_expert_failure(self, batch: RolloutBatch) -> None:
        if self._has_expert_played or not (played := episodes_of(batch.expert)):
            return
        self._has_expert_played = True
        if not any(episode.success for episode in played):
            self.callback.on_message(
                f"Iteration {self.state.iteration + 1}: the expert solved none of its first "
                f"{len(played)} tasks, so rl.replay.expert added nothing to replay. Check that the "
                "tasks have reference answers, and that its replies fit the rollout limits."
            )

    def _measure_rollouts(self, batch: RolloutBatch, record: Record) -> None:
        record |= rollout_metrics(batch.sampled, self.settings.filter.tolerance)
        for name, groups in by_part(batch.sampled).items():
            own = rollout_metrics(groups, self.settings.filter.tolerance)
            record |= part_metrics(name, own | {"groups_sampled": len(groups)})
        record |= self.sampler.metrics
        record |= policy_lags(batch, self.state.iteration, self.settings.max_staleness)
        with timed(record, "diagnostics"):
            record |= self._reasoning_metrics(batch)

    def _update_models(self, batch: RolloutBatch, settings: RLSettings, record: Record) -> None:
        state = self.state
        seed = derive_seed(self.seed, "minibatches", state.iteration)
        if settings.max_reply_prob:
            batch, skipped = skip_certain_turns(batch, settings.max_reply_prob)
            record["tokens_dropped_certain"] = skipped
        is_on_policy = self.sampler.is_exact and not settings.max_staleness
        batch, on_groups = self._scale_rewards(batch, record)
        record |= self.learner.update(
            batch,
            settings,
            self.limits,
            state.schedules,
            state.iteration,
            seed,
            is_on_policy,
            on_groups,
        )

    def _scale_rewards(
        self, batch: RolloutBatch, record: Record
    ) -> tuple[RolloutBatch, Callable[[list[Group]], None]]:
        """Puts a mixture's rewards on one scale. The function reports groups with their own."""
        previous = latest_by_part(self.state.records, self.parts, "reward_scale")
        scales = reward_scales(batch.sampled, self.settings.advantage, previous)
        for name, scale in scales.items():
            record |= part_metrics(name, {"reward_scale": scale})
        factors, metrics = reward_factors(batch.sampled, scales), dict(record)
        kept, dropped = (multiply_rewards(each, factors) for each in (batch.kept, batch.dropped))

        def on_groups(groups: list[Group]) -> None:
            inverse = {name: 1 / factor for name, factor in factors.items()}
            self.callback.on_groups(metrics, multiply_rewards(groups, inverse))

        return replace(batch, kept=kept, dropped=dropped), on_groups

    def _finish_iteration(
        self, collected: CollectedBatch, settings: RLSettings, record: Record
    ) -> None:
        state, (batch, stale, next_cursor) = self.state, collected
        record |= token_accounting(batch, stale, settings.filter.tolerance)
        record |= echo_trap_signs([*state.records, record])
        state.iteration, state.task_cursor = state.iteration + 1, next_cursor
        state.env_steps += env_steps(batch.sampled + batch.expert + stale)
        state.task_ids |= {group.task.id for group in batch.sampled}
        may_be_trained = batch.sampled + batch.expert if settings.replay.ratio else batch.kept
        state.observations |= observation_hashes(episodes_of(may_be_trained))
        record["env_steps"] = state.env_steps
        if settings.replay.expert:
            record["expert_steps"] = env_steps(batch.expert)
        if settings.learning_rate != "auto":  # Otherwise the learner has recorded it.
            record["learning_rate"] = settings.learning_rate
        # JSON cannot hold the NaN and infinite metrics of a diverged policy.
        state.records.append({name: each for name, each in record.items() if math.isfinite(each)})

    def _log_iteration(self) -> None:
        state = self.state
        record = state.records[-1]
        self.callback.on_log("rl", state.iteration, record)
        for iteration, event in events_of([record]):
            self.callback.on_message(f"Iteration {iteration}: {event.text}")
        for warning in latest_warnings(state.records):
            self.callback.on_message(str(warning))
        if text := few_peers_warning(state.records, self.settings.advantage):
            self.callback.on_message(text)
        note = f"success {record['success']:.0%}, best validation {state.best.mean('success'):.0%}"
        self._show_progress(note)

    def _show_progress(self, note: str = "") -> None:
        state = self.state
        if steps := self.settings.env_steps:
            self.callback.on_progress("rl", min(state.env_steps, steps), steps, note)
        else:
            self.callback.on_progress("rl", state.iteration, self.settings.iterations, note)

    def _reasoning_metrics(self, batch: RolloutBatch) -> Record:
        state = self.state
        settings, turns = self.settings.diagnostics, turns_of(episodes_of(batch.sampled))
        tokenizers = {name: part.chat_tokenizer for name, part in self.parts.items()}
        spans = [
            span
            for group in batch.sampled
            for span in extract_reasoning(
                turns_of(group.episodes), tokenizers.get(group.task.part, self.chat_tokenizer)
            )
        ]
        record = {"reasoning_tokens": sum(len(each.ids) for each in spans) / max(len(turns), 1)}
        if settings.reasoning_every and state.iteration % settings.reasoning_every == 0:
            sizes = settings.reasoning_prompts, settings.reasoning_samples
            seed = derive_seed(self.seed, "reasoning", state.iteration)
            record |= template_metrics(spans, self.learner.engine.logprob_model, *sizes, seed)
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
            ModelActor(
                self.chat_tokenizer, self.sampler, self.limits, temperature, parts=self.parts
            )
        )
