"""Checks that an environment implements the interface correctly, for `trimtab check-env`."""

import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

from trimtab.callbacks import MessageList
from trimtab.chat.formats import ReplyFormat, write_action
from trimtab.datasets.settings import TaskSettings
from trimtab.datasets.tasks import describe_task_files, load_tasks, split_tasks
from trimtab.envs.contract import Environment, temporary_env
from trimtab.episodes import Episode, Group, StopReason, Task, ToolCall, Turn, episodes_of, turns_of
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
    """Holds the result of one check. `note` says what was found, or why the check failed."""

    name: str
    passed: bool
    note: str
    is_warning: bool = False
    """Whether it passed, but found something that is probably a mistake."""


@dataclass(frozen=True)
class ScriptedActor(Actor):
    """Replies with the action that `choose` returns. None ends the episode."""

    format: ReplyFormat
    choose: Callable[[ActorRequest], str | ToolCall | None]
    follows_expert: bool = False

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        return [
            StopReason.DONE if action is None else Reply(write_action(self.format, action))
            for action in map(self.choose, requests)
        ]


def _nonsense_action(request: ActorRequest) -> str:
    return random.Random(request.seed).choice(_NONSENSE)


def _random_action(request: ActorRequest) -> str | ToolCall:
    return plausible_action(request, _NONSENSE)


def plausible_action(
    request: ActorRequest, texts: Sequence[str] = ("I do not know.",)
) -> str | ToolCall:
    """Draws a tool call or an admissible action, or else one of `texts`, by the request's seed."""
    rng = random.Random(request.seed)
    if not request.tools or rng.random() < 0.3:
        return rng.choice(request.admissible or texts)
    function = rng.choice(request.tools)["function"]
    values = {"string": "xyzzy", "integer": 1, "number": 0.5, "boolean": True, "array": []}
    arguments = {
        name: rng.choice(kind.get("enum") or [values.get(str(kind.get("type")))])
        for name, kind in function.get("parameters", {}).get("properties", {}).items()
    }
    return ToolCall(function["name"], arguments)


def require_no_errors(groups: Sequence[Group]) -> list[Episode]:
    """Returns the episodes, or raises a DataError for the first that ended in an error."""
    for failed in (episode for group in groups for episode in group.errors):
        reply = f", on the reply {failed.turns[-1].reply[:80]!r}" if failed.turns else ""
        raise DataError(f"Task {failed.task_id}{reply}: {failed.error}")
    return episodes_of(groups)


@dataclass
class Checker:
    """Tests an environment with scripted actors, in worker processes as in training."""

    make_env: Callable[[], Environment]
    rollouts: Rollouts
    task_settings: TaskSettings
    workers: WorkerSettings
    count: int
    """The number of tasks to roll out."""
    _played: dict[str, list[Episode]] = field(default_factory=dict)
    """The episodes of the checks so far, by who played them."""

    def run(self, steps: bool = True) -> Iterator[Check]:
        """Yields each check's result. If the check of the tasks fails, no other check runs.

        Args:
            steps: Whether to step through the environment, or to check only its tasks.
        """
        of_tasks = {"tasks": self._check_tasks, "split": self._check_split}
        of_steps = {
            "random_play": self._check_random_actions,
            "nonsense": self._check_nonsense,
            "determinism": self._check_determinism,
            "expert": self._check_expert,
        }
        for name, check in (of_tasks | of_steps if steps else of_tasks).items():
            try:
                yield Check(name, True, check())
            except TrimtabError as error:
                yield Check(name, False, str(error))
                if name == "tasks":
                    return
        if "random" in self._played:
            yield _check_state_keys(self._played, self.rollouts.prompts.settings.format == "tags")

    def _check_tasks(self) -> str:
        with temporary_env(self.make_env) as env:
            first = list(islice(load_tasks(env), _TASKS_COMPARED))
            has_own_tasks = not env.settings.tasks
            describe_task_files(env, notes := MessageList())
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
        if has_own_tasks and self._ids_in_another_process() != [task.id for task in first]:
            raise DataError(
                "Another process gets other tasks, or another order. Seed the task generator."
            )
        self._sample_tasks = list(known.values())[: self.count]
        return f"the first {len(first)} are fixed, and can be stored{notes}"

    def _ids_in_another_process(self) -> object:
        pool = WorkerPool(EnvRunnerFactory(self.make_env), self.workers)
        pool.submit(0, EnvCall("task_ids", (_TASKS_COMPARED,)))
        (ids,) = pool.collect(skip_slow=False).values()
        pool.release(0)
        if isinstance(ids, TrimtabError):
            raise ids
        return ids

    def _check_split(self) -> str:
        one_each = self.task_settings.model_copy(
            update=dict.fromkeys(("train", "validation", "test"), 1)
        )
        with temporary_env(self.make_env) as env:
            split_tasks(env, one_each)
        return "training, validation and test each get tasks"

    def _check_random_actions(self) -> str:
        episodes = self._played["random"] = self._rollout(_random_action)
        parts = sorted({name for episode in episodes for name in episode.reward_parts})
        rewards = ", ".join(parts) or "none"
        return f"{_describe_wins(episodes)}; rewards: {rewards}{describe_images(episodes)}"

    def _check_nonsense(self) -> str:
        self._played["nonsense"] = self._rollout(_nonsense_action)
        return "invalid actions raise no error"

    def _check_determinism(self) -> str:
        with temporary_env(self.make_env) as env:
            if not env.deterministic:
                return "not tested: the environment sets deterministic = False"
        for first, second in zip(
            self._rollout(_random_action), self._rollout(_random_action), strict=True
        ):
            if first != second:
                raise DataError(
                    f"Task {first.task_id} had two outcomes for the same seed and actions: "
                    f"{_describe_difference(first, second)}. Use the seed that reset() is given, "
                    "or set `deterministic = False`."
                )
        return "the same seed and actions give the same outcome"

    def _check_expert(self) -> str:
        try:
            self._played["expert"] = self._rollout(lambda each: each.expert_action, True)
            return _describe_wins(self._played["expert"])
        except SettingsError as error:
            if "has no expert" not in str(error):
                raise
        return "there is none"

    def _rollout(
        self, choose: Callable[[ActorRequest], str | ToolCall | None], follows_expert: bool = False
    ) -> list[Episode]:
        actor: Actor = ScriptedActor(self.rollouts.prompts.format, choose, follows_expert)
        return require_no_errors(self.rollouts.rollout(actor, self._sample_tasks, 1, seed=0))


def _check_state_keys(played: dict[str, list[Episode]], has_tags: bool) -> Check:
    """Looks for keys that are false or useless. Only the environment's author can be sure."""

    def moves(*players: str) -> list[tuple[Turn, Turn]]:
        episodes = (each for name in players for each in played.get(name, ()))
        return [move for each in episodes for move in pairwise(each.turns)]

    def warning(text: str) -> Check:
        note = f"{text}. That weakens or misleads a step advantage: see identify_state()"
        return Check("state_keys", True, note, is_warning=True)

    # In the other formats, any text is a valid message.
    for turn, after in moves("nonsense") if has_tags else ():
        if turn.state_key != after.state_key:
            return warning(
                f"the invalid action {''.join(turn.actions)!r:.20} changed the key from "
                f"{turn.state_key!r:.40} to {after.state_key!r:.40}"
            )
    if (expert := moves("expert")) and all(a.state_key == b.state_key for a, b in expert):
        return warning(f"no action of the expert changed the key, {expert[0][0].state_key!r:.40}")
    valid = [(turn, after) for turn, after in moves("random", "nonsense") if turn.valid]
    if valid and not has_tags and all(a.state_key != b.state_key for a, b in valid):
        return warning("every reply changed the key, so perhaps only equal histories share a state")
    return Check("state_keys", True, "no sign that they are false or useless")


def _describe_wins(episodes: list[Episode]) -> str:
    return f"won {sum(episode.success for episode in episodes)} of {len(episodes)}"


def describe_images(episodes: Sequence[Episode]) -> str:
    """Returns a clause on the episodes' pictures, or nothing if they have none."""
    if not (images := {image for turn in turns_of(episodes) for image in turn.images}):
        return ""
    width, height = max(((each.width, each.height) for each in images), key=math.prod)
    return f"; {len(images)} distinct pictures, of up to {width}x{height} pixels"


def _describe_difference(first: Episode, second: Episode) -> str:
    for number, (one, other) in enumerate(zip(first.turns, second.turns, strict=False), start=1):
        for name in ("observation", "images", "rewards", "state_key", "messages"):
            if getattr(one, name) != getattr(other, name):
                values = (f"{getattr(turn, name)!r:.80}" for turn in (one, other))
                return f"turn {number} had the {name} {' and then '.join(values)}"
    return "they ended differently"
