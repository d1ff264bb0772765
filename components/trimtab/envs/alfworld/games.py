"""Lists the games in ALFWorld's official folder layout."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from trimtab.episodes import Split, Task
from trimtab.errors import DataError
from trimtab.utils.hashing import digest

_RELEASE = "json_2.1.1"
_FOLDERS: dict[str, Split] = {"train": "train", "valid_seen": "validation", "valid_unseen": "test"}
_EXCLUDED = ("movable", "Sliced")
_SOLVABLE = b'"solvable":true'


def games_folder(data: Path) -> Path:
    return data / _RELEASE if (data / _RELEASE).is_dir() else data


def list_games(data: Path) -> list[Task]:
    """Returns the games as tasks, sorted by hash so that the first few are an unbiased sample."""
    tasks = sorted(_find_games(games_folder(data)), key=attrgetter("id"))
    if not tasks:
        raise DataError(
            f"{data} holds no game at {_RELEASE}/SPLIT/TASK/TRIAL/game.tw-pddl. "
            "Run `trimtab data fetch alfworld`, or set env.data to your copy."
        )
    return tasks


def _find_games(root: Path) -> Iterator[Task]:
    for folder, split in _FOLDERS.items():
        for path in root.glob(f"{folder}/*/*/game.tw-pddl"):
            game = path.relative_to(root).as_posix()
            if not any(word in game for word in _EXCLUDED) and _is_solvable(path):
                task_type = path.parents[1].name.partition("-")[0]
                yield Task(digest(game), {"game": game, "type": task_type}, split)


def _is_solvable(path: Path) -> bool:
    """Searches the bytes for the flag, since parsing thousands of large games would be slow."""
    compact = path.read_bytes().translate(None, b" \t\r\n")
    if not compact.endswith(b"}"):
        raise DataError(f"{path} is an incomplete game file. Fetch it again.")
    return _SOLVABLE in compact
