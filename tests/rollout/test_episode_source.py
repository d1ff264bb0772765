"""RL from an `EpisodeSource` that has no environment."""

import json

import torch

from helpers import make_policy, weights_of
from trimtab.build import Builder
from trimtab.episodes import Episode, Group, StopReason, Task, Turn
from trimtab.rollout.source import ActorRequest, EpisodeSource
from trimtab.settings import Settings
from trimtab.utils.hashing import derive_seed

ITERATIONS, GROUPS, GROUP_SIZE = 12, 4, 16


class SingleTurnSource(EpisodeSource):
    """Asks each task's question once, and rewards a reply that is made of letters."""

    def rollout(self, actor, tasks, group_size, seed):
        return [self._group(actor, task, group_size, seed) for task in tasks]

    def _group(self, actor, task, group_size, seed):
        messages = ({"role": "user", "content": task.data["question"]},)
        seeds = [derive_seed(seed, task.id, index) for index in range(group_size)]
        episodes = []
        for reply in actor([ActorRequest(messages, (), None, each) for each in seeds]):
            reward = float(reply.text.isalpha())
            turn = Turn(
                messages=messages,
                observation=task.data["question"],
                state_key=task.id,
                reply=reply.text,
                actions=(reply.text,),
                rewards={"letters": reward},
                valid=True,
                tokens=reply.tokens,
                policy_version=reply.policy_version,
            )
            episodes.append(Episode(task.id, (turn,), StopReason.DONE, bool(reward), reward))
        return Group(task, tuple(episodes))


def test_the_trainer_learns_from_a_source_without_an_environment(tmp_path):
    rl = {"engine": "torch", "algorithm": "grpo", "learning_rate": 1e-2, "iterations": ITERATIONS}
    settings = Settings(
        model={"name": "scratch"},
        env={"name": "frozenlake"},  # The settings need one, but the source replaces it.
        rollout={"max_reply_tokens": 1},
        rl=rl | {"groups": GROUPS, "group_size": GROUP_SIZE, "minibatch_rows": 32},
        compute={"device": "cpu"},
    )
    tasks = [Task.of(question=f"Letter {number}?") for number in range(16)]
    history, build = tmp_path / "rl.jsonl", Builder(settings, tmp_path)
    checkpoints = build.checkpoints("rl", tmp_path / "checkpoints")
    with build.rl_trainer(
        make_policy, tasks, tasks, checkpoints, history, source=SingleTurnSource()
    ) as trainer:
        best = build.policy_from(trainer.train())

    records = [json.loads(line) for line in history.read_text().splitlines()]
    steps = [GROUPS * GROUP_SIZE * iteration for iteration in range(1, ITERATIONS + 1)]
    assert [record["env_steps"] for record in records] == steps
    assert records[0]["success"] < 0.4
    assert records[-1]["success"] > 0.7
    assert not torch.equal(weights_of(best.model), weights_of(make_policy().model))
