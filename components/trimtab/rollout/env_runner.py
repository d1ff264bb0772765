"""Calls an environment for one episode, in this process or in a worker process."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Protocol, SupportsFloat

from trimtab.chat.formats import ParsedReply
from trimtab.envs.contract import Environment, Observation, Step, temporary_env
from trimtab.envs.tools import Toolbox, refuse_call
from trimtab.episodes import Episode, Task, ToolCall
from trimtab.errors import EpisodeError, SettingsError
from trimtab.rollout.rewards import RewardsByName, as_reward, call_functions
from trimtab.rollout.settings import RewardSettings
from trimtab.utils import plugins
from trimtab.utils.plugins import describe


@dataclass
class TurnResult:
    """The combined result of the actions or tool calls in one reply."""

    last_step: Step
    actions: list[str] = field(default_factory=list)
    """The actions and tool calls that were run."""
    rewards: dict[str, float] = field(default_factory=dict)
    tool_results: list[Observation] = field(default_factory=list)
    invalid_reason: str = ""
    """What was wrong with the first inadmissible action or invalid tool call."""
    executed: list[tuple[str | ToolCall, Observation]] = field(default_factory=list)
    """The actions and calls that reached the environment, each with its result."""
    state_key: str | None = None
    """The key that the environment gave to the state after them, if it gave one."""


class WorkerFactory(Protocol):
    """Tells the fork server what its workers run."""

    def prepare(self) -> None:
        """Loads what all workers share, before any is forked."""

    def worker(self) -> Any:
        """Returns an object whose `handle` answers each `EnvCall`, in a new worker."""

    def before_kill(self, pid: int) -> None:
        """Is called before a worker and its process group are killed."""
        return


@dataclass(frozen=True)
class EnvRunnerFactory(WorkerFactory):
    """Creates the `EnvRunner` for each episode. It is pickled and sent to the fork server."""

    make_env: Callable[[], Environment]
    rewards: Mapping[str, RewardSettings] = field(default_factory=dict)

    def prepare(self) -> None:
        """Loads what all episodes share, once, before any worker is forked."""
        with (
            temporary_env(self.make_env) as env,
            plugins.wrap_errors("The environment cannot start"),
        ):
            env.prepare()
        for reward in self.rewards.values():
            if reward.function:
                plugins.load(reward.function)

    def worker(self) -> "EnvWorker":
        return EnvWorker(self)

    def __call__(self) -> "EnvRunner":
        return EnvRunner(self.make_env(), self.rewards)


class EnvRunner:
    """Wraps one environment, checks what it returns, and passes on only picklable values."""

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
        self._last_step = Step(_check_observation(self._env.reset(task, seed), "reset() returned"))
        observation = self._last_step.observation
        return replace(observation, state_key=self._state_key(observation))

    def expert_action(self) -> str | ToolCall | None:
        return self._env.expert_action()

    def act(self, parsed: ParsedReply, skip_unknown: bool) -> TurnResult:
        """Runs a reply's tool calls or actions in order, until the episode ends.

        Args:
            parsed: The parsed reply.
            skip_unknown: Whether to skip an inadmissible action, instead of passing it to `step`.
        """
        result = TurnResult(self._last_step)
        if parsed.error and not parsed.calls:
            result.last_step = replace(self._last_step, observation=Observation(parsed.error))
        for call, error in zip(parsed.calls, parsed.call_errors, strict=False):
            if not result.last_step.done:
                step, reason = refuse_call(error) if error else self._toolbox.call(call)
                self._record_step(step, str(call), reason, result)
                result.tool_results.append(result.last_step.observation)
                if not reason:
                    result.executed.append((call, result.last_step.observation))
        for action in parsed.actions:
            match = self._match_action(action)
            reason = f"The action is not admissible: {action!r:.80}." if match is None else ""
            if reason and skip_unknown:
                result.invalid_reason = result.invalid_reason or reason
            elif not result.last_step.done:
                step = self._env.step(match or action)
                self._record_step(step, match or action, reason, result)
                result.executed.append((match or action, result.last_step.observation))
        if result.executed and not result.last_step.done:
            result.state_key = self._state_key(result.executed[-1][1])
        return result

    def finish(self, episode: Episode | None) -> RewardsByName:
        """Closes the environment. If the episode is given, it also calls the reward functions."""
        self.close()
        return call_functions(self._rewards, self._task, episode) if episode else {}

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._env.close()

    def _state_key(self, observation: Observation) -> str | None:
        if observation.state_key or (state := self._env.identify_state()) is None:
            return observation.state_key
        try:
            return state if state and isinstance(state, str) else json.dumps(state, sort_keys=True)
        except (TypeError, ValueError) as error:
            raise EpisodeError(
                f"identify_state() should return text or a value that JSON can hold: {error}"
            ) from error

    def _match_action(self, action: str) -> str | None:
        """Returns the action in the environment's letter case, or None if it is inadmissible."""
        admissible = self._last_step.observation.actions
        admissible = self._env.actions if admissible is None else admissible
        if admissible is None or action in admissible:
            return action
        return next((each for each in admissible if each.lower() == action.lower()), None)

    def _rewards_by_name(self, reward: float | Mapping[str, float]) -> Mapping[str, float]:
        if isinstance(reward, Mapping):
            return reward
        return {} if reward == 0 and "env" not in self._env.reward_names else {"env": reward}

    def _record_step(self, step: Step, action: str, reason: str, result: TurnResult) -> None:
        if not isinstance(step, Step):
            raise EpisodeError(f"step() returned {type(step).__name__}, and should return a Step")
        for name, value in self._rewards_by_name(step.reward).items():
            if name in self._rewards and name not in self._env.reward_names:
                raise EpisodeError(f"both the environment and `rewards` define '{name}'")
            result.rewards[name] = result.rewards.get(name, 0.0) + as_reward(name, value)
        result.actions.append(action)
        result.invalid_reason = result.invalid_reason or reason
        void = _as_flag("void", step.void)
        result.last_step = self._last_step = Step(
            observation=_check_observation(step.observation, "A Step holds"),
            done=_as_flag("done", step.done) or void,
            success=_as_flag("success", step.success),
            score=None if step.score is None else _as_score(step.score),
            void=void,
        )


def _as_flag(name: str, value: Any) -> bool:
    """Accepts None, and 0 or 1 of any numeric type. `bool` would take "False" and NaN as true."""
    if value is None or type(value) is bool:  # The check of a protocol is slow.
        return bool(value)
    if isinstance(value, SupportsFloat) and not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, RuntimeError):
            if float(value) in (0, 1):
                return bool(value)
    raise EpisodeError(f"A Step's `{name}` is {value!r:.80}, and should be True or False")


def _as_score(value: Any) -> float:
    with suppress(EpisodeError, TypeError):
        return as_reward("score", value)
    raise EpisodeError(f"A Step's `score` is {value!r:.80}, and should be a finite number or None")


def _check_observation(observation: object, source: str) -> Observation:
    if not isinstance(observation, Observation):
        raise EpisodeError(f"{source} {type(observation).__name__} in place of an Observation")
    actions = None if observation.actions is None else tuple(observation.actions)
    texts = (
        observation.text,
        observation.state_key or "",
        observation.goal or "",
        *(actions or ()),
    )
    if isinstance(observation.actions, str) or not all(isinstance(text, str) for text in texts):
        raise EpisodeError(
            "An Observation holds only text outside `images`, and its actions are a list of texts"
        )
    "".join(texts).encode()  # A lone surrogate would otherwise fail later, in the tokenizer.
    key, goal = observation.state_key, observation.goal
    return Observation(observation.text, actions, key, goal, observation.images)


class EnvCall(NamedTuple):
    """Names a method of `EnvRunner` and its arguments."""

    method: str
    arguments: tuple[Any, ...] = ()


class EnvPool(Protocol):
    """Runs the environment calls of many episodes, each identified by an integer."""

    capacity: int
    """How many episodes may run at once."""

    def submit(self, episode: int, call: EnvCall) -> None:
        """Starts an episode's next call. Its first call creates its environment."""

    def collect(self, skip_slow: bool) -> dict[int, Any]:
        """Waits for at least one pending call, and returns results or errors by episode.

        With `skip_slow`, it stops waiting once all pending calls exceed `workers.patience`.
        """

    def poll(self) -> dict[int, Any]:
        """Returns the results or errors that are ready, without waiting."""

    def release(self, episode: int) -> None:
        """Closes the episode's environment, even if a call is still running."""


class EnvWorker:
    """Runs one episode's calls, and returns errors instead of raising them."""

    def __init__(self, factory: EnvRunnerFactory) -> None:
        self._factory = factory
        self._runner: EnvRunner | None = None

    def handle(self, call: EnvCall) -> Any:
        try:
            self._runner = self._runner or self._factory()
            return getattr(self._runner, call.method)(*call.arguments)
        except SettingsError as error:  # Every episode would hit it, so it ends the run.
            return SettingsError(str(error))
        except (Exception, SystemExit) as error:
            self.close()
            return EpisodeError(describe(error))

    def close(self) -> None:
        if self._runner:
            with suppress(Exception):  # It must not hide the error that ended the episode.
                self._runner.close()


class InProcessEnvPool:
    """An `EnvPool` that runs each call at once in this process, without time or memory limits."""

    capacity = sys.maxsize

    def __init__(self, factory: EnvRunnerFactory) -> None:
        factory.prepare()
        self._factory = factory
        self._workers: dict[int, EnvWorker] = {}
        self._results: dict[int, Any] = {}

    def submit(self, episode: int, call: EnvCall) -> None:
        worker = self._workers.setdefault(episode, EnvWorker(self._factory))
        self._results[episode] = worker.handle(call)

    def collect(self, skip_slow: bool) -> dict[int, Any]:
        return self.poll()

    def poll(self) -> dict[int, Any]:
        results, self._results = self._results, {}
        return results

    def release(self, episode: int) -> None:
        self._results.pop(episode, None)
        if worker := self._workers.pop(episode, None):
            worker.close()
