"""Pools TextWorld's PDDL engines and caches their translations of games across episodes."""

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

_idle_engines: list[Any] = []


def acquire_engine() -> Any:
    """Returns an idle engine or a new one. They are reused because each loads a 34 MB library."""
    return _idle_engines.pop() if _idle_engines else _engine_factory()()


def release_engine(engine: Any) -> None:
    _idle_engines.append(engine)


@cache
def _engine_factory() -> Callable[[], Any]:
    # Importing alfworld creates this folder.
    os.environ["ALFWORLD_DATA"] = str(cache_folder("alfworld"))
    import fast_downward
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    fast_downward.pddl2sas = partial(_translate, fast_downward.pddl2sas)
    return lambda: AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))


def _translate(original: Callable[..., Any], domain: str, problem: str, **_: Any) -> Any:
    """Replaces `pddl2sas` with a cached call that ignores its options.

    The engine calls it four times per episode, twice for a form that only its planner reads.
    """
    return _load_or_translate(original, domain, problem)


@lru_cache(maxsize=32)
def _load_or_translate(original: Callable[..., Any], domain: str, problem: str) -> Any:
    folder = cache_folder(f"alfworld/translations-{version('fast-downward-textworld')}")
    path = folder / digest([domain, problem])
    # A group's workers load the same game at once, so one translates and the others wait.
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            argv = sys.argv  # The translator overwrites sys.argv.
            try:
                packed = zlib.compress(pickle.dumps(original(domain, problem)), 1)
            finally:
                sys.argv = argv
            with atomic_write(path) as draft:
                draft.write_bytes(packed)
    return pickle.loads(zlib.decompress(path.read_bytes()))
