"""`AgentRollouts`, the `EpisodeSource` for a user's own agent.

An event loop in a background thread serves the APIs and supervises the workers. The calling thread
runs the actor, on the batches that the loop gathers.
"""

import asyncio
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Self

from trimtab.chat.prompts import PromptBuilder
from trimtab.chat.settings import PromptSettings
from trimtab.episodes import Episode, StopReason, Task, Turn
from trimtab.errors import EpisodeError, SettingsError
from trimtab.harness.pool import AgentWorker, WorkerTimeoutError, new_key
from trimtab.harness.recorder import EpisodeRecorder
from trimtab.harness.runner import RunResult, Verdict
from trimtab.harness.server import Harness
from trimtab.rollout.env_runner import EnvCall
from trimtab.rollout.episode import EpisodeState
from trimtab.rollout.groups import GroupRollouts, JudgeFunction
from trimtab.rollout.rewards import add_rewards
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import Actor
from trimtab.serving.batching import Batcher, CallerExecutor
from trimtab.serving.chat_model import ChatModel
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks


class AgentRollouts(GroupRollouts):
    """Runs a user's agent against the served actor. Each reply that it gets becomes a turn.

    Args:
        harness: Runs the agent.
        prompt: Says whether replies have reasoning.
        limits: The limits on turns, tokens and errors.
        judges: Add rewards to the finished episodes.
        ranks: The processes that divide the groups among them.
    """

    def __init__(
        self,
        harness: Harness,
        prompt: PromptSettings,
        limits: RolloutSettings,
        judges: Sequence[JudgeFunction] = (),
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        super().__init__(limits, harness.factory.rewards, judges, ranks)
        self.harness, self.prompts = harness, PromptBuilder(prompt, "", None)

    def load_code(self) -> None:
        self.harness.load_agent()

    def clone(self) -> Self:
        clone = super().clone()
        clone.harness = self.harness.clone()
        return clone

    def _play(
        self, actor: Actor, states: Mapping[int, EpisodeState]
    ) -> Generator[tuple[int, Episode]]:
        if actor.follows_expert:
            raise SettingsError("An agent has no expert. Set collect.source to teacher or logs.")
        server, rollout = self.harness.server, _Rollout(self, actor)
        done = server.run(rollout.play_all(states))
        done.add_done_callback(lambda _: rollout.wake_caller())
        try:
            while True:
                is_last = done.done()
                self.harness.report()
                while rollout.finished:
                    yield rollout.finished.popleft()
                if rollout.failure:
                    raise rollout.failure
                if is_last:
                    return done.result()
                rollout.caller.run_next()
        finally:
            if not done.done():
                server.run(rollout.cancel())
                wait([done])


class _Rollout:
    """Plays the episodes of one rollout, in the server's event loop."""

    def __init__(self, source: AgentRollouts, actor: Actor) -> None:
        harness = source.harness
        self._server, self._workers = harness.server, harness.workers
        self._settings, self._rewards = harness.factory.settings, harness.factory.rewards
        self._limits, self._notify = source.limits, harness.server.messages.append
        self._tasks: list[asyncio.Task[None]] = []
        self._starting_since: dict[int, float] = {}
        self.caller, self.finished = CallerExecutor(), deque[tuple[int, Episode]]()
        self.failure: Exception | None = None
        batcher = Batcher(actor, self.caller, self._is_batch_ready)
        self._model = ChatModel(batcher, source.prompts.settings, source.limits.max_prompt_tokens)

    async def play_all(self, states: Mapping[int, EpisodeState]) -> None:
        waiting = deque(states.items())

        async def play_in_turn() -> None:
            try:
                while waiting:
                    slot, state = waiting.popleft()
                    self.finished.append((slot, await self._play(slot, state)))
                    self.wake_caller()
            except Exception as error:
                self._abort(error)

        count = min(len(waiting), self._workers.episodes)
        self._tasks = [asyncio.create_task(play_in_turn()) for _ in range(count)]
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._model.batcher.close()

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def wake_caller(self) -> None:
        self.caller.submit(lambda: None)

    def _abort(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.wake_caller()

    def _is_batch_ready(self) -> bool:
        """A batch waits for every episode, except one that has been busy for `workers.patience`."""
        episodes, patience = self._server.episodes.values(), self._workers.patience
        busy_since = [each.last_active for each in episodes if not each.is_waiting]
        busy_since += self._starting_since.values()
        if not busy_since or patience is None:
            return not busy_since
        return time.monotonic() - max(busy_since) > patience

    async def _play(self, slot: int, state: EpisodeState) -> Episode:
        server, is_clean = self._server, False
        self._starting_since[slot] = time.monotonic()
        try:
            worker = await server.pool.acquire()
        finally:
            del self._starting_since[slot]
        key = worker.key if self._settings.run else new_key()
        recorder = server.episodes[key] = EpisodeRecorder(
            self._model, server.forward, state, self._limits, self._notify, self._abort
        )
        try:
            episode, is_clean = await self._run_and_check(worker, key, recorder, state.task)
            return episode
        finally:
            del server.episodes[key]
            (server.pool.release if is_clean else server.pool.discard)(worker)

    async def _run_and_check(
        self, worker: AgentWorker, key: str, recorder: EpisodeRecorder, task: Task
    ) -> tuple[Episode, bool]:
        """Returns the episode, and whether its worker is fit for another."""
        pool = self._server.pool
        try:
            call, clock = EnvCall("run", (task, key)), recorder.seconds_without_call
            result: RunResult = await pool.call(worker, call, "one step of the agent", clock)
        except EpisodeError as error:
            turns = await recorder.finish()
            if isinstance(error, WorkerTimeoutError) and recorder.limit:
                return self._lost(task, turns, recorder.limit, None), False
            return self._failed(task, turns, str(error)), False
        turns, is_clean = await recorder.finish(), not result.leftovers
        if result.leftovers:
            self._notify(
                f"The agent left {' and '.join(result.leftovers)} running after its episode. They "
                "were killed with its worker. Starting a new one takes time, so let them end."
            )
        if problem := _outside_problem(result, recorder, turns):
            return self._failed(task, turns, problem), is_clean
        if result.crash:
            crash = None if recorder.limit else f"the agent crashed: {result.crash}"
            return self._lost(task, turns, recorder.limit, crash), is_clean
        episode = Episode(task.id, turns, recorder.limit or StopReason.DONE, False, 0.0)
        has_functions = any(reward.function for reward in self._rewards.values())
        try:
            call = EnvCall("check", (task, episode if has_functions and turns else None))
            verdict: Verdict = await pool.call(worker, call, "the check")
        except EpisodeError as error:
            return self._failed(task, turns, f"its check failed: {error}"), False
        return self._with_verdict(episode, verdict), is_clean

    def _failed(self, task: Task, turns: tuple[Turn, ...], problem: str) -> Episode:
        self._notify(f"An episode is left out, because {problem.partition(': ')[0]}.")
        return Episode(task.id, turns, StopReason.ERROR, False, 0.0, problem)

    def _lost(
        self, task: Task, turns: tuple[Turn, ...], limit: StopReason | None, crash: str | None
    ) -> Episode:
        """The agent gave no result. Leaving the episode out would hide the policy's mistake."""
        reward = self._settings.crash_reward
        episode = Episode(task.id, turns, limit or StopReason.CRASHED, False, reward, crash)
        return add_rewards(episode, {"crash": [reward]}) if turns and reward else episode

    def _with_verdict(self, episode: Episode, verdict: Verdict) -> Episode:
        for name, reward in self._rewards.items():
            if not (reward.function or reward.judge or name in verdict.rewards):
                self._notify(f"rewards.{name} has a weight, but a check gave no such reward.")
        score = sum(verdict.rewards.values())
        episode = replace(episode, success=verdict.success, score=score, ending=verdict.result)
        rewards = {name: [value] for name, value in verdict.rewards.items()}
        if not episode.turns:
            return episode
        return add_rewards(episode, {**rewards, **verdict.from_functions})


def _outside_problem(
    result: RunResult, recorder: EpisodeRecorder, turns: tuple[Turn, ...]
) -> str | None:
    """Returns why the episode says nothing about the policy, if that is so."""
    if recorder.has_outside_fault and (result.crash or not turns):
        return f"a call of the agent was refused: {recorder.refusal}"
    if turns or recorder.limit:
        return None
    if result.crash:
        return f"the agent crashed before its first reply: {result.crash}"
    hint = "it must take its address from OPENAI_BASE_URL or ANTHROPIC_BASE_URL"
    return f"the agent made no call to the policy: {recorder.refusal or hint}"
