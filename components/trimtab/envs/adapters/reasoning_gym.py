"""Adapts reasoning-gym's datasets, in which an episode is one question and one answer."""

import ast
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from trimtab.envs.adapters.catalogue import PrivateGlobals, Selection, check_name, first_of_each_id
from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.envs.extras import library_version, require_extra
from trimtab.episodes import Task
from trimtab.errors import SettingsError
from trimtab.utils import plugins
from trimtab.utils.hashing import digest

_DEFAULT_SIZE = 20_000
_SIZES = {"acre": 2_000}  # It makes all of its questions when it is created.

# These tables come from reading the package's source, which is why its version is pinned exactly.
REFUSED = {
    "codeio": "it runs model-written programs outside any sandbox to make its questions",
    "composite": "it only combines other datasets. Name those instead",
    "game_of_life_halting": "its scorer gives every answer the full reward",
}
# These draw from sets of strings, whose order differs between processes.
_DEPEND_ON_HASH_SEED = ("isomorphic_strings", "polynomial_multiplication", "ransom_note")
# These scorers call `eval` on an answer that is not exactly right, so they are never called.
_EXACT_MATCH = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
# These scorers pass the answer to SymPy's parser, which calls `eval`. They get only formulas,
# which have no strings, attributes or names of Python.
_NUMBER = r"\d+(?:\.\d+)?"
_FUNCTION = r"(?:a?(?:sin|cos|tan|sec|csc|cot)h?|exp|log|ln|sqrt|Abs|pi)"
_ARITHMETIC = re.compile(rf"(?:{_NUMBER}|[-+/() ]|\*(?! *\*))++", re.ASCII)
_ALGEBRA = re.compile(rf"(?:{_NUMBER}|[-+*/() ]|(?:{_FUNCTION}|[a-zCEXYZ])\b)++", re.ASCII)
_FORMULAS = {
    "countdown": _ARITHMETIC,
    "puzzle24": _ARITHMETIC,
    "intermediate_integration": _ALGEBRA,
    "polynomial_multiplication": _ALGEBRA,
    "simple_integration": _ALGEBRA,
    # This scorer runs nothing, but gives "nan" the full reward.
    "complex_arithmetic": re.compile(r"[-+.\d\s()eij]+", re.IGNORECASE),
}


class ReasoningGymSettings(EnvSettings):
    datasets: Selection
    """A dataset's name, a list of names, or a mapping from each name to its options."""


class ReasoningGym(Environment):
    Settings = ReasoningGymSettings
    settings: ReasoningGymSettings
    instructions = "Answer the question. Your action is the final answer alone, in the form asked."

    def __init__(self, settings: ReasoningGymSettings) -> None:
        super().__init__(settings)
        require_extra("reasoning-gym", "reasoning_gym")
        self.version = f"{self.version}+reasoning-gym-{library_version('reasoning-gym')}"

    def prepare(self) -> None:
        for name in self.settings.datasets:
            self._dataset(name)

    def tasks(self) -> Iterator[Task]:
        sizes = {name: len(self._dataset(name)) for name in self.settings.datasets}
        return first_of_each_id(
            self._generate(name, index)
            for index in range(max(sizes.values()))
            for name, size in sizes.items()
            if index < size
        )

    def notes_on_tasks(self) -> Iterator[str]:
        for name in self.settings.datasets:
            if name in _DEPEND_ON_HASH_SEED and os.environ.get("PYTHONHASHSEED") != "0":
                yield f"{name} gives other questions in each process. Set PYTHONHASHSEED=0."

    def read_task(self, record: dict[str, Any]) -> Task:
        check_name("type", record["type"], self.settings.datasets, self.settings.datasets)
        return _task(record["type"], {"metadata": {}} | record)

    def reset(self, task: Task, seed: int) -> Observation:
        self._name = task.data["type"]
        self._entry = {**task.data, "metadata": ast.literal_eval(task.data["metadata"])}
        return Observation(task.data["question"])

    def step(self, action: str) -> Step:
        reward, text = self._score(action)
        return Step(Observation(text), reward, done=True, success=math.isclose(reward, 1))

    def expert_action(self) -> str | None:
        answer = (self._entry["answer"] or "").strip()
        return answer if answer and self.step(answer).success else None

    def _score(self, answer: str) -> tuple[float, str]:
        """Returns an answer's reward, and a sentence on how it was scored."""
        name, entry = self._name, self._entry
        oracles = [entry["answer"] or "", *entry["metadata"].get("valid_answers", ())]
        # An action has no white space around it, but some oracle answers have.
        answer = next((each for each in oracles if each.strip() == answer.strip()), answer)
        if name in _EXACT_MATCH:
            return float(answer in oracles), "The answer was scored."
        if name in _FORMULAS and not _FORMULAS[name].fullmatch(answer):
            return 0.0, "The answer is not a formula of the kind asked."
        dataset = self._dataset(name)
        try:
            with PrivateGlobals(0).active():
                reward = float(dataset.score_answer(answer, entry))
        except Exception as error:  # Several scorers raise on an answer of another form.
            return 0.0, f"The answer could not be read: {plugins.describe(error)}."
        if not math.isfinite(reward):
            return 0.0, "The answer is not a finite number."
        return reward, "The answer was scored."

    def _dataset(self, name: str) -> Any:
        return _create_dataset(name, json.dumps(self.settings.datasets[name]))

    def _generate(self, name: str, index: int) -> Task:
        dataset = self._dataset(name)
        with (
            plugins.wrap_errors(f"The dataset {name} cannot make its question {index}"),
            PrivateGlobals(index).active(),
        ):
            return _task(name, dataset[index])


@cache
def _create_dataset(name: str, options: str) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    check_name("env.datasets", name, DATASETS, DATASETS.keys() - REFUSED)
    if name in REFUSED:
        raise SettingsError(f"env.datasets: {name} cannot be used, because {REFUSED[name]}.")
    given, fields = json.loads(options), DATASETS[name][1].__dataclass_fields__
    for option in given:
        check_name(f"env.datasets.{name}", option, fields, fields)
    with plugins.wrap_errors(f"env.datasets.{name}"), PrivateGlobals(0).active():
        return create_dataset(name, **{"seed": 0, "size": _SIZES.get(name, _DEFAULT_SIZE)} | given)


def _task(name: str, entry: Mapping[str, Any]) -> Task:
    """Returns a task that holds all that its scorer needs, and whose identity is its question."""
    answer = None if entry["answer"] is None else str(entry["answer"])
    # Scorers compare tuples and look up integer keys, which JSON would not keep.
    metadata = repr(_as_literal(entry["metadata"]))
    data = {"type": name, "question": entry["question"], "answer": answer, "metadata": metadata}
    return Task(digest(entry["question"]), data)


def _as_literal(value: Any) -> Any:
    """Converts a value to one that `ast.literal_eval` can read back. Other objects become text."""
    if isinstance(value, dict):
        return {_as_literal(key): _as_literal(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_as_literal, value))
    if hasattr(value, "tolist"):
        return _as_literal(value.tolist())
    is_plain = value is None or type(value) in (bool, int, str)
    return value if is_plain or (type(value) is float and math.isfinite(value)) else str(value)
