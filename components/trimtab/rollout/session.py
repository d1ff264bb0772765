"""The environment's side of one episode. It runs wherever the environment does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from trimtab import user_code
from trimtab.envs.contract import Environment, Observation, Step, inspecting
from trimtab.envs.tools import Toolbox
from trimtab.episodes import Episode, Task, ToolCall
from trimtab.errors import EpisodeError
from trimtab.policy.formats import Parsed
from trimtab.rewards.ledger import Payments, as_reward, call_functions
from trimtab.rewards.settings import RewardSettings


@dataclass
class Outcome:
    """What one reply led to."""

    last: Step
    actions: list[str] = field(default_factory=list)
    rewards: dict[str, float] = field(default_factory=dict)
    results: list[str] = field(default_factory=list)
    admissible: bool = True


@dataclass(frozen=True)
class SessionFactory:
    make_env: Callable[[], Environment]
    rewards: Mapping[str, RewardSettings] = field(default_factory=dict)

    def prepare(self) -> None:
        with inspecting(self.make_env) as env, user_code.explaining("The environment cannot start"):
            env.prepare()
        for reward in self.rewards.values():
            if reward.function:
                user_code.load(reward.function)

    def __call__(self) -> "Session":
        return Session(self.make_env(), self.rewards)


class Session:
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

    def act(self, parsed: Parsed, skip_unknown: bool) -> Outcome:
        outcome = Outcome(self._last)
        if parsed.complaint:
            outcome.last = replace(self._last, observation=Observation(parsed.complaint))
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

    def finish(self, episode: Episode | None) -> Payments:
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
