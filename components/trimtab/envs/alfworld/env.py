"""Defines the ALFWorld environment, with ARLArena's reward."""

from pathlib import Path
from typing import Any

from trimtab.envs.alfworld.engine import acquire_engine, release_engine
from trimtab.envs.alfworld.expert import Expert
from trimtab.envs.alfworld.games import games_folder, list_games
from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.envs.extras import require_extra
from trimtab.episodes import Task
from trimtab.utils.hashing import digest

_WIN_REWARD = 10.0
_GOAL = "Your task is to: "
# These facts only record the past: what was looked at, and what was once true.
_HISTORY = ("checked", "not_")


class AlfworldSettings(EnvSettings):
    data: Path = Path("data/alfworld")
    """The folder that holds `json_2.1.1`."""

    def files(self) -> list[Path]:
        return [games_folder(self.data.expanduser())]


class Alfworld(Environment):
    Settings = AlfworldSettings
    settings: AlfworldSettings
    instructions = "You are a robot in a home. Do the task, with one of the listed actions a turn."
    _engine: Any = None

    def prepare(self) -> None:
        require_extra("alfworld", "alfworld", "fast_downward")
        release_engine(acquire_engine())

    def tasks(self) -> list[Task]:
        return list_games(self.settings.data.expanduser())

    def reset(self, task: Task, seed: int) -> Observation:
        self._game = games_folder(self.settings.data.expanduser()) / task.data["game"]
        self._engine = self._engine or acquire_engine()
        self._engine.load(str(self._game))
        self._state = self._engine.reset()
        self._initial_facts = frozenset(self._state["_facts"])
        self._seed, self._last_action = seed, ""
        self._expert: Expert | None = None
        room, marker, goal = self._state["feedback"].partition(_GOAL)
        return self._observe(room.strip(), marker + goal)

    def step(self, action: str) -> Step:
        self._state, _, won = self._engine.step(action)
        self._last_action = action
        return Step(self._observe(self._state["feedback"]), _WIN_REWARD * won, won, won)

    def identify_state(self) -> str:
        """Hashes the facts that have changed: where things are, and what is open, hot and so on."""
        changed = self._initial_facts.symmetric_difference(self._state["_facts"])
        return digest(sorted(str(fact) for fact in changed if not fact.name.startswith(_HISTORY)))

    def expert_action(self) -> str | None:
        self._expert = self._expert or Expert(self._game, self._seed)
        # Facts are formatted only here, because the engine would otherwise do so at every step.
        facts = list(map(self._engine.unwrapped._get_human_readable_fact, self._state["_facts"]))
        return self._expert.next_action(self._state, facts, self._last_action)

    def close(self) -> None:
        if self._engine:
            release_engine(self._engine)
            self._engine = None

    def _observe(self, text: str, goal: str | None = None) -> Observation:
        actions = tuple(each for each in self._state["admissible_commands"] if each != "help")
        return Observation(text, actions, goal=goal)
