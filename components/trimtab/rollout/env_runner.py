"""The environment's side of one episode. It runs wherever the environment does."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Protocol

from trimtab.chat.formats import ParsedReply
from trimtab.envs.contract import Environment, Observation, Step, temporary_env
from trimtab.envs.tools import Toolbox
from trimtab.episodes import Episode, Task, ToolCall
from trimtab.errors import EpisodeError, SettingsError
from trimtab.rollout.rewards import RewardsByName, as_reward, call_functions
from trimtab.rollout.settings import RewardSettings
from trimtab.utils import plugins
from trimtab.utils.plugins import describe


@dataclass
class Outcome:
    """What one reply led to."""

    last: Step
    actions: list[str] = field(default_factory=list)
    rewards: dict[str, float] = field(default_factory=dict)
    results: list[str] = field(default_factory=list)
    admissible: bool = True


@dataclass(frozen=True)
class EnvRunnerFactory:
    make_env: Callable[[], Environment]
    rewards: Mapping[str, RewardSettings] = field(default_factory=dict)

    def prepare(self) -> None:
        with (
            temporary_env(self.make_env) as env,
            plugins.wrap_errors("The environment cannot start"),
        ):
            env.prepare()
        for reward in self.rewards.values():
            if reward.function:
                plugins.load(reward.function)

    def __call__(self) -> "EnvRunner":
        return EnvRunner(self.make_env(), self.rewards)


class EnvRunner:
    """Holds the environment to its contract, and hands on only plain values."""

    def __init__(self, env: Environment, rewards: Mapping[str, RewardSettings]) -> None:
        self._env, self._rewards = env, rewards
        self._is_open = True

    @cached_property
    def _toolbox(self) -> Toolbox:
        return Toolbox(self._env.tools())

    def task_ids(self, count: int) -> list[str]:
        return [task.id for task in islice(self._env.tasks(), count)]

    def reset(self, task: Task, seed: int) -> Observation:
        self._task = task
        self._last = Step(_checked(self._env.reset(task, seed), "reset() returned"))
        return self._last.observation

    def expert_action(self) -> str | ToolCall | None:
        return self._env.expert_action()

    def act(self, parsed: ParsedReply, skip_unknown: bool) -> Outcome:
        outcome = Outcome(self._last)
        if parsed.error:
            outcome.last = replace(self._last, observation=Observation(parsed.error))
        for call in parsed.calls:
            if not outcome.last.done:
                step, is_proper = self._toolbox.call(call)
                self._take(step, str(call), is_proper, outcome)
                outcome.results.append(outcome.last.observation.text)
        for action in parsed.actions:
            known = self._spelling_of(action)
            if known is None and skip_unknown:
                outcome.admissible = False
            elif not outcome.last.done:
                self._take(
                    self._env.step(known or action), known or action, known is not None, outcome
                )
        return outcome

    def finish(self, episode: Episode | None) -> RewardsByName:
        """Closes the environment. Given the episode, it also calls the reward functions."""
        self.close()
        return call_functions(self._rewards, self._task, episode) if episode else {}

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._env.close()

    def _spelling_of(self, action: str) -> str | None:
        """The action as the environment spells it, or None if it is not admissible."""
        listed = self._last.observation.actions
        listed = self._env.actions if listed is None else listed
        if listed is None or action in listed:
            return action
        return next((each for each in listed if each.lower() == action.lower()), None)

    def _by_name(self, reward: float | Mapping[str, float]) -> Mapping[str, float]:
        if isinstance(reward, Mapping):
            return reward
        return {} if reward == 0 and "env" not in self._env.reward_names else {"env": reward}

    def _take(self, step: Step, action: str, admissible: bool, outcome: Outcome) -> None:
        if not isinstance(step, Step):
            raise EpisodeError(f"step() returned {type(step).__name__}, and should return a Step")
        for name, value in self._by_name(step.reward).items():
            if name in self._rewards and name not in self._env.reward_names:
                raise EpisodeError(f"the environment pays '{name}', which `rewards` also defines")
            outcome.rewards[name] = outcome.rewards.get(name, 0.0) + as_reward(name, value)
        outcome.actions.append(action)
        outcome.admissible &= admissible
        outcome.last = self._last = Step(
            observation=_checked(step.observation, "A Step holds"),
            done=bool(step.done or step.void),
            success=bool(step.success),
            score=None if step.score is None else as_reward("score", step.score),
            void=bool(step.void),
        )


def _checked(seen: object, source: str) -> Observation:
    if not isinstance(seen, Observation):
        raise EpisodeError(f"{source} {type(seen).__name__} in place of an Observation")
    actions = None if seen.actions is None else tuple(seen.actions)
    texts = (seen.text, seen.state_key or "", seen.goal or "", *(actions or ()))
    if isinstance(seen.actions, str) or not all(isinstance(text, str) for text in texts):
        raise EpisodeError("An Observation holds only text, and its actions are a list of texts")
    "".join(texts).encode()  # Half a character would fail later, in the tokenizer.
    return Observation(seen.text, actions, seen.state_key, seen.goal)


class Call(NamedTuple):
    """A method of EnvRunner, with its arguments."""

    method: str
    arguments: tuple[Any, ...] = ()


class EnvPool(Protocol):
    capacity: int
    """How many episodes may be under way."""

    def submit(self, episode: int, call: Call) -> None:
        """An episode has one call under way at a time. Its first opens its session."""

    def collect(self, can_go_on: bool) -> dict[int, Any]:
        """Some calls' results or errors. None, if the caller `can_go_on` and the rest are slow."""

    def poll(self) -> dict[int, Any]:
        """Those that are there already."""

    def release(self, episode: int) -> None:
        """Ends the session, in whatever state it is."""


class EnvWorker:
    """Answers one episode's calls. It gives back an error in place of raising it."""

    def __init__(self, factory: EnvRunnerFactory) -> None:
        self._factory = factory
        self._session: EnvRunner | None = None

    def answer(self, call: Call) -> Any:
        try:
            self._session = self._session or self._factory()
            return getattr(self._session, call.method)(*call.arguments)
        except SettingsError as error:  # Every episode would meet it, so it ends the run.
            return SettingsError(str(error))
        except (Exception, SystemExit) as error:
            self.close()
            return EpisodeError(describe(error))

    def close(self) -> None:
        if self._session:
            with suppress(Exception):  # The error that led here is the one to report.
                self._session.close()


class InProcessEnvPool:
    capacity = sys.maxsize

    def __init__(self, factory: EnvRunnerFactory) -> None:
        factory.prepare()
        self._factory = factory
        self._servers: dict[int, EnvWorker] = {}
        self._results: dict[int, Any] = {}

    def submit(self, episode: int, call: Call) -> None:
        server = self._servers.setdefault(episode, EnvWorker(self._factory))
        self._results[episode] = server.answer(call)

    def collect(self, can_go_on: bool) -> dict[int, Any]:
        return self.poll()

    def poll(self) -> dict[int, Any]:
        results, self._results = self._results, {}
        return results

    def release(self, episode: int) -> None:
        self._results.pop(episode, None)
        if server := self._servers.pop(episode, None):
            server.close()
