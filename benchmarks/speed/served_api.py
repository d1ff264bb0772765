"""Times rollouts of 64 episodes at once, as an `Environment` and through the served API."""

import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from speed.workloads import MODEL
from trimtab.build import Builder
from trimtab.episodes import Task, episodes_of, turns_of
from trimtab.rollout.source import ActorRequest, ActorWrapper, Response
from trimtab.settings import Settings
from trimtab.utils.hashing import derive_seed, digest
from trimtab.utils.runtime import keep_freed_memory

CODE = Path(__file__).with_name("interview.py")
CITIES = ("Lima", "Oslo", "Cairo", "Hanoi", "Quito", "Porto", "Dakar", "Perth")
GROUP_SIZE, REPLY_TOKENS = 8, 16
SIDES = {
    "environment": {"name": f"{CODE}:Interview"},
    "agent": {"name": "agent", "run": f"{CODE}:run", "tasks": "unused.jsonl"},
}


@dataclass(frozen=True)
class SeededByPrompt(ActorWrapper):
    """Seeds each reply by its messages, so that both sides sample the same conversations."""

    seen: Counter[str] = field(default_factory=Counter)

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        return self.actor(list(map(self._seeded, requests)))

    def _seeded(self, request: ActorRequest) -> ActorRequest:
        self.seen[key := digest(request.messages)] += 1
        return replace(request, seed=derive_seed(key, self.seen[key]))


def measure(rollouts: int) -> dict[str, Any]:
    """Alternates between the sides. The first rollout of each also starts its workers."""
    keep_freed_memory()
    tasks, found = [Task.of(city=city) for city in CITIES], defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        builders = {
            name: stack.enter_context(Builder(_settings(env), Path(folder)))
            for name, env in SIDES.items()
        }
        sources = {name: build.episode_source() for name, build in builders.items()}
        policy = builders["agent"].base_policy()
        for seed in range(rollouts):
            for name, build in builders.items():
                actor, started = SeededByPrompt(build.actor(policy, 1.0)), time.perf_counter()
                groups = sources[name].rollout(actor, tasks, GROUP_SIZE, seed)
                found[f"{name}_seconds"].append(time.perf_counter() - started)
                tokens = [turn.tokens for turn in turns_of(episodes_of(groups))]
                found[f"{name}_tokens"].append(sum(len(x.prompt) + len(x.reply) for x in tokens))
                found[f"{name}_calls"].append(len(tokens))
    return found


def _settings(env: dict[str, str]) -> Settings:
    return Settings.model_validate(
        {
            "model": {"name": MODEL},
            "env": env,
            "prompt": {"thinking": False, "history": "all"},
            "rollout": {"max_reply_tokens": REPLY_TOKENS},
            "workers": {"episodes": len(CITIES) * GROUP_SIZE},
            "compute": {"device": "cpu"},
        }
    )
