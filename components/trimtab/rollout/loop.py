"""The episode loop: many episodes in lockstep, so that an actor can answer them in one batch."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

from trimtab.envs.contract import Environment, Step
from trimtab.episodes import Episode, Group, StopReason, Task, Turn
from trimtab.errors import TrimtabError
from trimtab.hashing import derive_seed
from trimtab.policy.prompts import PromptBuilder
from trimtab.policy.settings import PromptSettings
from trimtab.rollout.actor import Actor, Cue, Reply
from trimtab.rollout.settings import RolloutSettings


class Rollouts:
    """Plays tasks of one environment, with one prompt format and one set of limits."""

    def __init__(
        self, make_env: Callable[[], Environment], prompt: PromptSettings, limits: RolloutSettings
    ) -> None:
        self._make_env = make_env
        self.limits = limits
        with closing(make_env()) as env:
            self.prompts = PromptBuilder(prompt, env.instructions, env.actions)

    def play(self, actor: Actor, tasks: Sequence[Task], group_size: int, seed: int) -> list[Group]:
        """One group per task, in order. Every draw is seeded by (seed, task, episode, turn)."""
        with ExitStack() as stack:
            plays = [
                _Play(
                    stack.enter_context(closing(self._make_env())), self.prompts, task, luck, each
                )
                for task, luck in zip(tasks, _group_seeds(tasks, seed), strict=True)
                for each in range(group_size)
            ]
            for _ in range(self.limits.max_turns):
                if not (active := [play for play in plays if play.stop_reason is None]):
                    break
                cues = [play.cue() for play in active]
                for play, cue, reply in zip(active, cues, actor(cues), strict=True):
                    play.advance(cue, reply)
        episodes = [play.finish() for play in plays]
        self._check_errors(episodes)
        return [
            _group(task, episodes[index * group_size : (index + 1) * group_size])
            for index, task in enumerate(tasks)
        ]

    def play_one(self, actor: Actor, task: Task, seed: int) -> Episode:
        (group,) = self.play(actor, [task], 1, seed)
        return (*group.episodes, *group.errors)[0]

    def _check_errors(self, episodes: list[Episode]) -> None:
        errors = [episode.error for episode in episodes if episode.error]
        if errors and len(errors) > self.limits.max_error_share * len(episodes):
            raise TrimtabError(
                f"The environment failed in {len(errors)} of {len(episodes)} episodes, more than "
                f"rollout.max_error_share allows. The first error: {errors[0]}"
            )


def _group_seeds(tasks: Sequence[Task], seed: int) -> Iterator[int]:
    """A task's seed ignores its place in the list, unless the task stands there twice."""
    times: dict[str, int] = {}
    for task in tasks:
        times[task.id] = times.get(task.id, 0) + 1
        yield derive_seed(seed, task.id, times[task.id])


def _group(task: Task, episodes: list[Episode]) -> Group:
    sound = tuple(episode for episode in episodes if not episode.error)
    return Group(task, sound, tuple(episode for episode in episodes if episode.error))


class _Play:
    """One episode under way."""

    def __init__(
        self, env: Environment, prompts: PromptBuilder, task: Task, seed: int, number: int
    ) -> None:
        self.stop_reason: StopReason | None = None
        self._env, self._prompts, self._task = env, prompts, task
        self._seed, self._number = seed, number
        self._turns: list[Turn] = []
        self._last: Step | None = None
        self._error: str | None = None
        with self._containing_errors():
            self._observation = env.reset(task, seed)

    def cue(self) -> Cue:
        seen = self._observation
        messages = self._prompts.messages(self._turns, seen.text, seen.actions)
        admissible = self._env.actions if seen.actions is None else seen.actions
        seed = derive_seed(self._seed, self._number, len(self._turns))
        return Cue(messages, admissible, seed, self._env)

    def advance(self, cue: Cue, reply: Reply | StopReason) -> None:
        if isinstance(reply, StopReason):
            self.stop_reason = reply
            return
        seen, parsed = self._observation, self._prompts.format.parse(reply.text)
        rewards: dict[str, float] = {}
        with self._containing_errors():
            for action in parsed.actions:
                if self.stop_reason is None:
                    self._act(action, rewards)
        admissible = cue.admissible is None or all(a in cue.admissible for a in parsed.actions)
        self._turns.append(
            Turn(
                messages=cue.messages,
                observation=seen.text,
                state_key=seen.text if seen.state_key is None else seen.state_key,
                reply=reply.text,
                actions=parsed.actions,
                rewards=rewards,
                valid=parsed.well_formed and admissible,
                stop_reason=reply.stop_reason,
                tokens=reply.tokens,
                policy_version=reply.policy_version,
            )
        )

    def _act(self, action: str, rewards: dict[str, float]) -> None:
        step = self._last = self._env.step(action)
        named = step.reward if isinstance(step.reward, Mapping) else {"env": step.reward}
        for name, reward in named.items():
            if not math.isfinite(reward):
                raise ValueError(f"the reward '{name}' is {reward}")
            rewards[name] = rewards.get(name, 0.0) + float(reward)
        self._observation = step.observation
        if step.done:
            self.stop_reason = StopReason.DONE

    @contextmanager
    def _containing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.stop_reason, self._error = StopReason.ERROR, f"{type(error).__name__}: {error}"

    def finish(self) -> Episode:
        last = self._last
        own_score = last.score if last else None
        return Episode(
            task_id=self._task.id,
            turns=tuple(self._turns),
            stop_reason=self.stop_reason or StopReason.TURN_LIMIT,
            success=bool(last and last.success),
            score=sum(turn.reward for turn in self._turns) if own_score is None else own_score,
            error=self._error,
        )
