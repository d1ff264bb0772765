"""Adapts TextArena's single-player games."""

from collections.abc import Iterator
from inspect import signature
from itertools import count
from typing import Any

from trimtab.envs.adapters.catalogue import PrivateGlobals, Selection, check_name, first_of_each_id
from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.envs.extras import library_version, require_extra
from trimtab.episodes import Task
from trimtab.errors import SettingsError
from trimtab.utils import plugins
from trimtab.utils.hashing import digest

# These tables come from reading the package's source, which is why its version is pinned exactly.
# They name a game's folder there. Importing some games starts a download, so none is tried.
PLAYABLE = (
    *("Blackjack", "Countdown", "Crosswords", "Cryptarithm", "FrozenLake", "Game2048"),
    *("GuessTheNumber", "LightsOut", "LogicPuzzle", "Mastermind", "Minesweeper", "PegJump"),
    *("RushHour", "Secretary", "Set", "Slitherlink", "Sokoban", "Sudoku", "ThreeCardMonte"),
    "TowerOfHanoi",
)
REFUSED = {
    **dict.fromkeys(("GuessWho", "TwentyQuestions"), "it calls a model at OpenRouter"),
    **dict.fromkeys(
        ("Hangman", "Wordle", "WordLadder", "WordSearch"), "it downloads NLTK's word lists"
    ),
    **dict.fromkeys(("BabyAiText", "Klondike"), "it does not start in this version of TextArena"),
    "UltimateTexasHoldem": "it does not start on Python 3.11",
    "Bandit": "it gives a worse choice a higher reward",
    "FifteenPuzzle": "it raises an error when it is solved",
}
# The reward of a win, where that is not 1.
_FULL_REWARD = {"Set": 20}
# This game lays its mines after the first move, so its starts all look the same.
_IDENTIFIED_BY_SEED = ("Minesweeper",)


class TextArenaSettings(EnvSettings):
    games: Selection
    """A game's id, a list of ids, or a mapping from each id to its options."""


class TextArena(Environment):
    Settings = TextArenaSettings
    settings: TextArenaSettings
    instructions = "Play the game. Your action is one move, in the form that its rules give."

    def __init__(self, settings: TextArenaSettings) -> None:
        super().__init__(settings)
        require_extra("textarena", "textarena")
        self.version = f"{self.version}+textarena-{library_version('textarena')}"

    def prepare(self) -> None:
        for name, options in self.settings.games.items():
            with plugins.wrap_errors(f"env.games.{name}"):
                _Game(name, options, seed=0)

    def tasks(self) -> Iterator[Task]:
        games = self.settings.games
        return first_of_each_id(self._task(name, seed) for seed in count() for name in games)

    def read_task(self, record: dict[str, Any]) -> Task:
        check_name("type", record["type"], self.settings.games, self.settings.games)
        return self._task(record["type"], int(record["seed"]))

    def reset(self, task: Task, seed: int) -> Observation:
        name = task.data["type"]
        self._game = _Game(name, self.settings.games[name], task.data["seed"])
        return self._game.observe()

    def step(self, action: str) -> Step:
        return self._game.step(action)

    def _task(self, name: str, seed: int) -> Task:
        """Returns a task whose identity is the game's start, hidden state included."""
        game = _Game(name, self.settings.games[name], seed)
        start = game.observe()
        identity = [start.goal, start.state_key, game.folder in _IDENTIFIED_BY_SEED and seed]
        return Task(digest(identity), {"type": name, "seed": seed})


class _Game:
    """Runs one game without TextArena's observation wrappers, since Trimtab keeps the history."""

    def __init__(self, name: str, options: dict[str, Any], seed: int) -> None:
        from textarena.wrappers import ActionFormattingWrapper

        spec = _find_game(name)
        game_class = plugins.load(spec.entry_point)
        known = signature(game_class).parameters
        for option in options:
            check_name(f"env.games.{name}", option, known, known)
        self.folder = _folder(spec)
        self._board: list[str] = []
        self._globals = PrivateGlobals(seed)
        with self._globals.active():  # Some games draw their puzzle in the constructor.
            self._env = ActionFormattingWrapper(game_class(**spec.kwargs | options))
            self._env.reset(num_players=1, seed=seed)

    def observe(self) -> Observation:
        """Returns the game's new messages and its latest board. The rules become the goal."""
        # Some games mix up their arguments, and give the player's action as a message's kind.
        messages = [
            ("PLAYER_ACTION" if isinstance(kind, str) else kind.name, text)
            for _, text, kind in self._env.get_observation()[1]
        ]
        rules = [text for kind, text in messages if kind == "PROMPT"]
        self._board = [text for kind, text in messages if kind == "GAME_BOARD"][-1:] or self._board
        shown_elsewhere = ("PROMPT", "GAME_BOARD", "PLAYER_ACTION")
        news = [text for kind, text in messages if kind not in shown_elsewhere]
        state = self._env.state
        ending = [state.game_info[0]["reason"] or ""] if state.done else []
        text = "\n".join([*news, *self._board, *ending]) or "It is your move."
        state_key = digest([text, _as_json(state.game_state)])
        return Observation(text, state_key=state_key, goal="\n".join(rules) or None)

    def step(self, action: str) -> Step:
        with self._globals.active():
            done, _ = self._env.step(action)
        if not done:
            return Step(self.observe())
        rewards, info = self._env.close()
        # After an invalid move, some games give their reason in place of the reward.
        reward = 0 if isinstance(rewards[0], str) else rewards[0] / _FULL_REWARD.get(self.folder, 1)
        return Step(self.observe(), reward, True, reward >= 1 and not info[0]["invalid_move"])


def _find_game(name: str) -> Any:
    """Returns a game's entry in TextArena's registry, if the game can be played."""
    from textarena.envs.registration import ENV_REGISTRY

    check_name("env.games", name, ENV_REGISTRY, playable_games())
    if (folder := _folder(ENV_REGISTRY[name])) not in PLAYABLE:
        reason = REFUSED.get(folder, "it is for several players")
        raise SettingsError(f"env.games: {name} cannot be used, because {reason}.")
    return ENV_REGISTRY[name]


def playable_games() -> Iterator[str]:
    """Yields the ids that can be played, without those that differ only in their wrappers."""
    from textarena.envs.registration import ENV_REGISTRY

    for name, spec in ENV_REGISTRY.items():
        if _folder(spec) in PLAYABLE and not name.endswith(("-raw", "-train")):
            yield name


def _folder(spec: Any) -> str:
    return str(spec.entry_point).removeprefix("textarena.envs.").partition(".")[0]


def _as_json(value: Any) -> Any:
    """Converts a game's state to JSON values that are the same in every process."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(digest(_as_json(item)) for item in value)
    has_default_repr = (text := repr(value)) == object.__repr__(value)  # It shows an address.
    return _as_json(value.__getstate__()) if has_default_repr else text
