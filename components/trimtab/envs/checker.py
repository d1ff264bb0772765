"""Tests an environment against the contract, in worker processes as training would run it."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from trimtab.chat.formats import ReplyFormat, write_action
from trimtab.datasets.settings import TaskSettings
from trimtab.datasets.tasks import load_tasks, split_tasks
from trimtab.envs.contract import Environment, temporary_env
from trimtab.episodes import Episode, StopReason, Task, ToolCall, episodes_of
from trimtab.errors import DataError, SettingsError, TrimtabError
from trimtab.rollout.env_runner import EnvCall, EnvRunnerFactory
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.settings import WorkerSettings
from trimtab.rollout.source import Actor, ActorRequest, Reply, Response
from trimtab.rollout.workers import WorkerPool

_NONSENSE = ("", "xyzzy", "-1", "é√ {[(\"'", "long " * 200)
_TASKS_COMPARED = 50


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    note: str


@dataclass(frozen=True)
class _Player(Actor):
    format: ReplyFormat
    choose: Callable[[ActorRequest], str | ToolCall | None]
    follows_expert: bool = False

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        return [
            StopReason.DONE if action is None else Reply(write_action(self.format, action))
            for action in map(self.choose, requests)
        ]


def _nonsense(request: ActorRequest) -> str:
    return random.Random(request.seed).choice(_NONSENSE)


def _at_random(request: ActorRequest) -> str | ToolCall:
    rng = random.Random(request.seed)
    if not request.tools or rng.random() < 0.3:
        return rng.choice(request.admissible or _NONSENSE)
    function = rng.choice(request.tools)["function"]
    values = {"string": "xyzzy", "integer": 1, "number": 0.5, "boolean": True, "array": []}
    arguments = {
        name: rng.choice(kind.get("enum") or [values.get(str(kind.get("type")))])
        for name, kind in function["parameters"]["properties"].items()
    }
    return ToolCall(function["name"], arguments)


@dataclass
class Checker:
    make_env: Callable[[], Environment]
    rollouts: Rollouts
    lists: TaskSettings
    workers: WorkerSettings
    count: int
    """How many tasks to play."""

    def run(self) -> Iterator[Check]:
        """Stops after the tasks if there is nothing to play."""
        for name in ("tasks", "split", "random_play", "nonsense", "determinism", "expert"):
            try:
                yield Check(name, True, getattr(self, f"_{name}")())
            except TrimtabError as error:
                yield Check(name, False, str(error))
                if name == "tasks":
                    return

    def _tasks(self) -> str:
        with temporary_env(self.make_env) as env:
            first = list(islice(load_tasks(env), _TASKS_COMPARED))
            is_own = not env.settings.tasks
        if not first:
            raise DataError("There is no task.")
        known: dict[str, Task] = {}
        for task in first:
            try:
                stored = replace(task, data=json.loads(json.dumps(task.data, allow_nan=False)))
            except (TypeError, ValueError) as error:
                raise DataError(f"Task {task.id} cannot be stored as JSON: {error}.") from error
            if known.setdefault(task.id, stored).data != stored.data:
                raise DataError(f"Two different tasks have the id {task.id}.")
        if is_own and self._ids_in_another_process() != [task.id for task in first]:
            raise DataError("Another process gets other tasks, or another order. Seed the draws.")
        self._played = list(known.values())[: self.count]
        return f"the first {len(first)} are fixed, and can be stored"

    def _ids_in_another_process(self) -> object:
        pool = WorkerPool(EnvRunnerFactory(self.make_env), self.workers)
        pool.submit(0, EnvCall("task_ids", (_TASKS_COMPARED,)))
        (ids,) = pool.collect(can_go_on=False).values()
        pool.release(0)
        if isinstance(ids, TrimtabError):
            raise ids
        return ids

    def _split(self) -> str:
        few = self.lists.model_copy(update=dict.fromkeys(("train", "validation", "test"), 1))
        with temporary_env(self.make_env) as env:
            split_tasks(env, few)
        return "training, validation and test each get tasks"

    def _random_play(self) -> str:
        episodes = self._play(_at_random)
        parts = sorted({name for episode in episodes for name in episode.reward_parts})
        return f"{_wins(episodes)}; rewards: {', '.join(parts) or 'none'}"

    def _nonsense(self) -> str:
        self._play(_nonsense)
        return "it is played without an error"

    def _determinism(self) -> str:
        with temporary_env(self.make_env) as env:
            if not env.deterministic:
                return "not tested: the environment disclaims it"
        for once, again in zip(self._play(_at_random), self._play(_at_random), strict=True):
            if once != again:
                raise DataError(
                    f"Task {once.task_id} went two ways on one seed and the same actions: "
                    f"{_difference(once, again)}. Draw from the seed that reset() is given, or "
                    "set `deterministic = False`."
                )
        return "one seed and the same actions give one outcome"

    def _expert(self) -> str:
        try:
            return _wins(self._play(lambda request: request.expert_action, follows_expert=True))
        except SettingsError as error:
            if "has no expert" not in str(error):
                raise
        return "there is none"

    def _play(
        self, choose: Callable[[ActorRequest], str | ToolCall | None], follows_expert: bool = False
    ) -> list[Episode]:
        player: Actor = _Player(self.rollouts.prompts.format, choose, follows_expert)
        groups = self.rollouts.rollout(player, self._played, 1, seed=0)
        for broken in (episode for group in groups for episode in group.errors):
            reply = f", on the reply {broken.turns[-1].reply[:80]!r}" if broken.turns else ""
            raise DataError(f"Task {broken.task_id}{reply}: {broken.error}")
        return episodes_of(groups)


def _wins(episodes: list[Episode]) -> str:
    return f"won {sum(episode.success for episode in episodes)} of {len(episodes)}"


def _difference(once: Episode, again: Episode) -> str:
    for number, (one, other) in enumerate(zip(once.turns, again.turns, strict=False), start=1):
        for name in ("observation", "rewards", "state_key", "messages"):
            if getattr(one, name) != getattr(other, name):
                values = (f"{getattr(turn, name)!r:.80}" for turn in (one, other))
                return f"turn {number} had the {name} {' and then '.join(values)}"
    return "they ended differently"
