"""Forward and backward passes over one group of a real benchmark, as a tree and padded.

The episodes follow the expert, and stray at random from its advice. A reply is 32 tokens of its
own, for the reasoning, and the action.
"""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from speed.our_side import needed
from speed.workloads import MODEL, words
from trimtab.chat.formats import ReplyFormat, write_action
from trimtab.envs.registry import EnvFactory
from trimtab.episodes import Row, turns_of
from trimtab.models.logprobs import LogprobModel
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings
from trimtab.recipes import recipe_text
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.source import Actor, ActorRequest, Reply
from trimtab.settings import check_settings, parse_yaml
from trimtab.utils.runtime import keep_freed_memory

_STRAYING, _REASONING = 0.3, 32


@dataclass(frozen=True)
class Wanderer(Actor):
    format: ReplyFormat
    follows_expert = True

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Reply]:
        return [Reply(write_action(self.format, self._choose(request))) for request in requests]

    def _choose(self, request: ActorRequest) -> Any:
        rng = random.Random(request.seed)
        others = [action for action in request.admissible or () if not action.startswith("search[")]
        strays = others and (request.expert_action is None or rng.random() < _STRAYING)
        return rng.choice(others) if strays else request.expert_action


def measure(recipe: str, env: dict[str, str], group_size: int, turns: int) -> dict[str, Any]:
    keep_freed_memory()
    params = parse_yaml(recipe_text(recipe), recipe)
    settings = check_settings(params | {"env": params["env"] | env}, recipe)
    make_env = EnvFactory(settings.env.model_dump(mode="json"))
    limits = settings.rollout.model_copy(update={"max_turns": turns})
    rollouts, task = Rollouts(make_env, settings.prompt, limits), next(iter(make_env().tasks()))
    (group,) = rollouts.rollout(Wanderer(rollouts.prompts.format), [task], group_size, seed=0)
    policy = Policy.load(MODEL, settings.prompt, ComputeSettings(device="cpu"))
    rows = [
        Row.of_turn(
            policy.chat_tokenizer.encode_prompt(turn.messages),
            (*words(_REASONING, number), *policy.chat_tokenizer.encode_reply(turn.reply)),
        )
        for number, turn in enumerate(turns_of(group.episodes))
    ]
    plain = LogprobModel(policy.model, False, policy.compute.tokens_per_pass)
    _seconds(policy.logprob_model, rows[:1])
    return {
        "rows": len(rows),
        "tokens": sum(len(row.ids) for row in rows),
        "tokens_distinct": needed(policy, rows)["tokens_distinct"],
        "tree_seconds": _seconds(policy.logprob_model, rows),
        "plain_seconds": _seconds(plain, rows),
    }


def _seconds(logprob_model: LogprobModel, rows: list[Row]) -> float:
    started = time.perf_counter()
    for batch in logprob_model.micro_batches(rows):
        logprob_model([rows[index] for index in batch]).logp.sum().backward()
    return time.perf_counter() - started
