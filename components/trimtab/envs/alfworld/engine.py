"""TextWorld's PDDL engine, with the work that it would repeat for every episode done once."""

import fcntl
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib.metadata import version
from typing import Any

from trimtab.utils.files import atomic_write, cache_folder
from trimtab.utils.hashing import digest

_idle: list[Any] = []


def take_engine() -> Any:
    """Each engine loads its own copy of a 34 MB library, so they are reused."""
    return _idle.pop() if _idle else _engine_maker()()


def return_engine(engine: Any) -> None:
    _idle.append(engine)


@cache
def _engine_maker() -> Callable[[], Any]:
    # Importing alfworld creates this folder.
    os.environ["ALFWORLD_DATA"] = str(cache_folder("alfworld"))
    import fast_downward
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    fast_downward.pddl2sas = partial(_translate, fast_downward.pddl2sas)
    return lambda: AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))


def _translate(original: Callable[..., Any], domain: str, problem: str, **_: Any) -> Any:
    """The engine asks four times an episode, twice for a form that only its planner reads."""
    return _load_or_translate(original, domain, problem)


@lru_cache(maxsize=32)
def _load_or_translate(original: Callable[..., Any], domain: str, problem: str) -> Any:
    folder = cache_folder(f"alfworld/translations-{version('fast-downward-textworld')}")
    path = folder / digest([domain, problem])
    # The workers of a group want the same game at once: one translates and the others wait.
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            arguments = sys.argv  # The translator overwrites them.
            try:
                packed = zlib.compress(pickle.dumps(original(domain, problem)), 1)
            finally:
                sys.argv = arguments
            with atomic_write(path) as draft:
                draft.write_bytes(packed)
    return pickle.loads(zlib.decompress(path.read_bytes()))
