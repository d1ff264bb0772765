"""Times forward and backward passes over one group of a real benchmark, as a tree and padded.

The episodes follow the expert, with a random action in some turns. Each reply is 32 random tokens,
in place of reasoning, followed by the action.
"""

import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speed.our_side import forward_costs
from speed.workloads import MODEL, words
from trimtab.build import Builder
from trimtab.chat.formats import ReplyFormat, write_action
from trimtab.episodes import Row, turns_of
from trimtab.models.logprobs import LogprobModel
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings
from trimtab.recipes import recipe_text
from trimtab.rollout.source import Actor, ActorRequest, Reply
from trimtab.settings import check_settings, parse_yaml
from trimtab.utils.runtime import keep_freed_memory

_RANDOM_SHARE, _REASONING_TOKENS = 0.3, 32


@dataclass(frozen=True)
class NoisyExpert(Actor):
    format: ReplyFormat
    follows_expert = True

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Reply]:
        return [Reply(write_action(self.format, self._choose(request))) for request in requests]

    def _choose(self, request: ActorRequest) -> Any:
        rng = random.Random(request.seed)
        others = [action for action in request.admissible or () if not action.startswith("search[")]
        is_random = others and (request.expert_action is None or rng.random() < _RANDOM_SHARE)
        return rng.choice(others) if is_random else request.expert_action


def measure(recipe: str, env: dict[str, str], group_size: int, turns: int) -> dict[str, Any]:
    keep_freed_memory()
    params = parse_yaml(recipe_text(recipe), recipe)
    settings = check_settings(params | {"env": params["env"] | env}, recipe)
    settings = settings.model_copy(update={"compute": ComputeSettings(device="cpu")})
    with tempfile.TemporaryDirectory() as folder:
        build = Builder(settings, Path(folder))
        rows = group_rows(build, policy := build.policy_from(MODEL), group_size, turns)
    plain = LogprobModel(policy.model, False, policy.logprob_model.tokens_per_pass)
    _seconds(policy.logprob_model, rows[:1])
    return {
        "rows": len(rows),
        "tokens": sum(len(row.ids) for row in rows),
        "tokens_distinct": forward_costs(policy.model, rows)["tokens_distinct"],
        "tree_seconds": _seconds(policy.logprob_model, rows),
        "plain_seconds": _seconds(plain, rows),
    }


def group_rows(build: Builder, policy: Policy, group_size: int, turns: int) -> list[Row]:
    """Plays one group on the environment's first task, and returns a row for each turn."""
    limits = build.settings.rollout.model_copy(update={"max_turns": turns})
    source, task = build.episode_source(limits=limits), next(iter(build.make_env().tasks()))
    (group,) = source.rollout(NoisyExpert(source.prompts.format), [task], group_size, seed=0)
    return [
        Row.of_turn(
            policy.chat_tokenizer.encode_prompt(turn.messages),
            (*words(_REASONING_TOKENS, number), *policy.chat_tokenizer.encode_reply(turn.reply)),
        )
        for number, turn in enumerate(turns_of(group.episodes))
    ]


def _seconds(logprob_model: LogprobModel, rows: list[Row]) -> float:
    started = time.perf_counter()
    for batch in logprob_model.micro_batches(rows):
        logprob_model([rows[index] for index in batch]).logp.sum().backward()
    return time.perf_counter() - started
