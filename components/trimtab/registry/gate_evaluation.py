"""Plays the gate's episodes: a version and the champion, on the same tasks with the same seeds."""

import math
from dataclasses import replace
from functools import cached_property

from trimtab.datasets.storage import read_table
from trimtab.datasets.tasks import alternate_parts, extra_held_out_tasks, find_tasks
from trimtab.envs.contract import Environment
from trimtab.episodes import SPLITS, Group, Task, Turn, in_part
from trimtab.errors import DataError, SettingsError
from trimtab.evaluation.comparison import Comparison, Scorecard
from trimtab.evaluation.gate import (
    GateResult,
    check_promotion,
    check_regression_tasks,
    check_sequentially,
)
from trimtab.evaluation.results import Results
from trimtab.evaluation.sequential import Look, plan_looks, task_budget
from trimtab.registry.versions import download, uri_of
from trimtab.settings import Settings
from trimtab.stages.context import Context
from trimtab.tracking.store import Store
from trimtab.utils.hashing import derive_seed, digest

_REGRESSION_EPISODES = 5
_SEQUENTIAL_DRAWS = 8  # A draw generates all earlier ones too, so their number is bounded.


class GateEvaluation:
    """Evaluates one challenger. It keeps what it played, in case the champion changes meanwhile."""

    def __init__(self, context: Context, store: Store, challenger: str) -> None:
        self._context, self._store, self._challenger = context, store, challenger
        self._settings = context.settings
        self._is_sampled = context.settings.evaluate.temperature > 0
        self._test_size = sum(part.tasks.test for part in self._settings.parts.values())
        self._played: dict[tuple[str, Look], Results] = {}

    def judge(self, champion: str | None) -> GateResult:
        """Returns the verdict on the challenger. Without a champion, only its limits count."""
        promotion, test_size = self._settings.promotion, self._test_size
        checks = []
        if promotion.regression_tasks:
            card = Scorecard.of(self._regression_results)
            checks.append(check_regression_tasks(card, promotion.regression_tasks))
        if champion is None:
            only = Look(promotion.tasks or test_size)
            verdict = check_promotion(self._scorecard(self._challenger, [only]), None, promotion)
        else:
            looks = plan_looks(promotion, test_size, len(self.tasks), self._is_sampled)

            def play(look: Look) -> Comparison:
                so_far = looks[: looks.index(look) + 1]
                new, old = (self._scorecard(each, so_far) for each in (self._challenger, champion))
                return Comparison(new, old)

            verdict = check_sequentially(play, looks, promotion, test_size)
        return replace(verdict, checks=[*verdict.checks, *checks])

    @cached_property
    def tasks(self) -> list[Task]:
        """Returns the challenger's own held-out tasks, up to the budget."""
        settings, demos = self._settings, self._context.workspace.demos
        draw = int(self._challenger) - 1
        draw = draw if settings.promotion.tasks else draw % _SEQUENTIAL_DRAWS
        count = task_budget(settings.promotion, self._test_size)
        self._context.callback.on_message(f"Drawing up to {count:,} held-out tasks.")
        each = math.ceil(count / len(settings.parts))
        tasks = self._context.build.tasks_of_parts(
            lambda _, env, part: extra_held_out_tasks(env, part.tasks, "test", draw, each)
        )
        # Validation keeps only the listed test tasks out of imported demonstrations.
        cloned = set(read_table(demos)["task_id"].to_pylist()) if demos.exists() else set()
        if not (unseen := [task for task in tasks if task.id not in cloned]):
            raise DataError(f"The gate has no task: all {len(tasks)} are in the demonstrations.")
        # An early look must be a random sample, and a benchmark may list its tasks by type.
        unseen.sort(key=lambda task: digest([draw, task.id]))
        return alternate_parts(unseen)[:count]  # Every look needs enough of a small part.

    @cached_property
    def _regression_results(self) -> Results:
        context, ids = self._context, self._settings.promotion.regression_tasks
        made = [split for split in SPLITS if context.workspace.tasks(split).exists()]
        listed = [task for split in made for task in context.tasks(split)]

        def find(name: str, env: Environment, _: Settings) -> list[Task]:
            prefix = in_part(name, "")
            own_ids = [id.removeprefix(prefix) for id in ids if id.startswith(prefix)]
            own = (task.alone for task in listed if task.part == name)
            return list(find_tasks(env, own_ids, own).values())

        found = {task.id: task for task in context.build.tasks_of_parts(find)}
        if unknown := [id for id in ids if id not in found]:
            raise SettingsError(
                f"promotion.regression_tasks: no task has the id {', '.join(unknown)}. "
                "The files in data/tasks/ list each task with its id."
            )
        usual = self._settings.evaluate.episodes_per_task
        episodes = max(usual, _REGRESSION_EPISODES) if self._is_sampled else usual
        tasks, seed = list(found.values()), self._settings.seed
        return self._evaluate(self._challenger, tasks, episodes, seed, "regression tasks")

    def _scorecard(self, version: str, looks: list[Look]) -> Scorecard:
        """Returns a version's results up to the last of `looks`, and plays what is missing."""
        groups: dict[str, Group] = {}
        for index, look in enumerate(looks):
            if (version, look) not in self._played:
                before = looks[index - 1] if index else Look(0)
                self._played[version, look] = self._play(version, before, look, index + 1)
            for new in self._played[version, look].groups:
                old = groups.get(new.task.id, Group(new.task, ()))
                episodes, errors = old.episodes + new.episodes, old.errors + new.errors
                groups[new.task.id] = replace(new, episodes=episodes, errors=errors)
        return Scorecard.of(Results(list(groups.values())), self._settings.promotion.metric)

    def _play(self, version: str, before: Look, look: Look, number: int) -> Results:
        """Plays what a look adds: new tasks, or else more episodes of the same ones."""
        tasks, seed = self.tasks[before.tasks : look.tasks], self._settings.seed
        episodes = self._settings.evaluate.episodes_per_task
        if look.repeats > before.repeats:
            tasks, seed = self.tasks, derive_seed(seed, "repeat", look.repeats)
            episodes *= look.repeats - before.repeats
        return self._evaluate(version, tasks, episodes, seed, f"look {number}")

    def _evaluate(
        self, version: str, tasks: list[Task], episodes: int, seed: int, label: str
    ) -> Results:
        settings = self._settings
        folder = download(self._store, uri_of(settings.registry.name, version))
        if not settings.sampler.starts_servers:
            # Servers that a user runs hold one architecture, which may not be this version's.
            settings = settings.with_local_sampler()
        section = settings.evaluate.model_copy(update={"episodes_per_task": episodes})
        settings = settings.model_copy(update={"evaluate": section, "seed": seed})
        with replace(self._context.build, settings=settings) as build:
            results = build.evaluate(build.policy(folder), tasks, f"version {version}, {label}")
        return Results([_drop_prompts(group) for group in results.groups])


def _drop_prompts(group: Group) -> Group:
    """The prompts of thousands of long episodes would take gigabytes, and no check reads them."""

    def shrink(turn: Turn) -> Turn:
        return replace(turn, messages=(), tokens=turn.tokens and replace(turn.tokens, prompt=()))

    episodes = (replace(each, turns=tuple(map(shrink, each.turns))) for each in group.episodes)
    return replace(group, episodes=tuple(episodes))
