import math
from dataclasses import replace

import pytest
import torch

from helpers import lake_task, lake_tasks, make_episode
from loops import finish
from trimtab.algorithms.settings import ReplaySettings
from trimtab.callbacks import MessageList
from trimtab.envs.frozenlake import FrozenLake
from trimtab.episodes import Group, Task, Tokens
from trimtab.errors import SettingsError
from trimtab.settings import check_settings
from trimtab.training.batch import build_training_batch
from trimtab.training.replay import ReplayBuffer, best_success
from trimtab.training.settings import RLSettings

HARD_LAKE = lake_task("POO___ _OO___ _OO___ _OO___ G_____ ______")


def episode(name, rewards, logp=-1.0, **changes):
    """Makes an episode whose turns reply with `name`. Each change has a value for every turn."""
    plain = make_episode(rewards)
    turns = tuple(
        replace(
            turn,
            tokens=Tokens("", (1, 2 + index), (name,), (logp,)),
            **{key: values[index] for key, values in changes.items()},
        )
        for index, turn in enumerate(plain.turns)
    )
    return replace(plain, turns=turns)


def group(*episodes):
    return Group(Task("task", {}), episodes)


def hard(name):
    return group(episode(name, [1]), episode(9, [0]))


def names(episodes):
    return sorted(turns[0].reply[0] for turns in episodes)


def test_the_best_success_has_the_highest_return_then_the_fewest_turns_then_the_likeliest_replies():
    failure = replace(episode(1, [9]), success=False)
    ranked = [episode(2, [1]), episode(3, [0, 2]), episode(4, [2], -2.0), episode(5, [2])]
    for count in range(1, 5):
        assert names([best_success(group(failure, *ranked[:count]))]) == [count + 1]
    assert best_success(group(failure)) == best_success(group()) == []


def test_only_valid_trained_turns_without_a_negative_advantage_are_replayed():
    flags = {"valid": [1, 0, 1, 1, 1], "train": [1, 1, 0, 1, 1], "advantage": [None, 1, 1, -1, 0]}
    kept = best_success(group(episode(1, [0, 0, 0, 0, 1], **flags)))
    assert [each.prompt[1] - 2 for each in kept] == [0, 4]


def test_an_episode_leaves_the_buffer_at_its_age_limit_and_survives_a_checkpoint(tmp_path):
    buffer, restored = ReplayBuffer(), ReplayBuffer()
    for name in (1, 2, 3):
        buffer.add([hard(name), group(episode(9, [0]))], ReplaySettings(max_age=2))
    assert names(buffer.sample(9, seed=0)) == [2, 3]
    assert {tuple(names(buffer.sample(1, seed))) for seed in range(9)} == {(2,), (3,)}
    buffer.save(tmp_path)
    restored.load(tmp_path)
    assert restored == buffer
    restored.load(tmp_path / "from before the first iteration")
    assert not restored


def test_a_group_that_mostly_succeeded_is_not_replayed():
    buffer = ReplayBuffer()
    groups = [group(*[episode(wins, [1])] * wins, episode(9, [0])) for wins in (1, 3, 4)]
    buffer.add(groups, ReplaySettings(max_success=0.75))
    assert names(buffer.sample(9, seed=0)) == [1, 3]


def test_only_the_experts_turns_lose_their_log_probabilities():
    buffer = ReplayBuffer()
    buffer.add([hard(1)], ReplaySettings(), expert=[group(episode(2, [1])), group()])
    assert [turn.logprobs for (turn,) in buffer.by_iteration[0]] == [(-1.0,), ()]


def test_a_replayed_turn_is_weighted_by_its_truncated_importance_ratio(warm_start):
    model, settings = warm_start().logprob_model, RLSettings(algorithm="sampo_plus")
    by_expert = Tokens("", (1, 2), (3,), ())

    def batch_of(*turns):
        return build_training_batch([], model, None, settings, 1.0, replayed=[list(turns)])

    now = batch_of(by_expert).old.logp.item()
    then = [replace(by_expert, logprobs=(now - math.log(ratio),)) for ratio in (0.25, 1.5, 10)]
    batch = batch_of(by_expert, *then)
    assert batch.weights.flatten().tolist() == pytest.approx([1, 0.25, 1.5, 2], rel=1e-4)
    assert torch.equal(batch.advantages, torch.full((4, 1), settings.replay.advantage))


def test_a_replayed_turn_is_skipped_while_the_policy_finds_its_reply_likely(warm_start):
    model = warm_start().logprob_model

    def batch_of(episodes, max_prob):
        settings = RLSettings(algorithm="sampo_plus", max_reply_prob=max_prob)
        return build_training_batch([], model, None, settings, 1.0, replayed=episodes)

    # All were unlikely when they were sampled. A longer reply is less likely now.
    short, longer, longest = (Tokens("", (1, 2), (3,) * n, (-9.0,) * n) for n in (1, 2, 3))
    whole = batch_of([[short, longer], [short], [longest]], 0.999)
    between = math.exp(whole.old.logp[:2].sum().item() / 2)
    batch = batch_of([[short, longer], [short], [longest]], between)
    assert (whole.replayed, batch.replayed, batch.group_sizes) == (4, 2, [1, 0, 1])
    assert batch.sequences.turns == whole.sequences.select([1, 3]).turns
    assert torch.equal(batch.weights, whole.weights[[1, 3]])
    assert batch_of([[short]], between) is None


def test_replayed_turns_stay_out_of_the_metrics_of_new_ones(make_loop):
    loop = make_loop(algorithm="sampo_plus", iterations=4, tasks=lake_tasks(30, size=3))
    records = finish(loop).records
    assert records[0]["replayed_episodes"] == 0
    assert records[-1]["replayed_episodes"] == records[-2]["replay_buffer"] > 0
    for record in records:
        dropped = sum(count for key, count in record.items() if key.startswith("tokens_dropped"))
        assert record["tokens_sampled"] == record["tokens_trained"] + dropped
        assert record.get("sampler_gap", 0) < 1e-3


def test_the_expert_plays_what_a_whole_group_failed_and_its_steps_count(make_loop):
    def run(folder, **replay):
        sizes = {"iterations": 9, "learning_rate": 3e-3, "groups": 2, "group_size": 2}
        return finish(
            make_loop(folder, [HARD_LAKE], algorithm="sampo_plus", replay=replay, **sizes)
        )

    alone, helped = run("alone"), run("helped", expert=True)
    first = helped.records[0]
    assert (first["success"], first["expert_steps"], first["replay_buffer"]) == (0, 8, 2)
    assert first["env_steps"] == alone.records[0]["env_steps"] + 8
    assert len(helped.observations) >= 4  # The states on the expert's path.
    assert helped.best.mean("success") > alone.best.mean("success")


def test_an_experts_error_is_reported_once_and_stops_nothing(make_loop, monkeypatch):
    def fail(self):
        raise RuntimeError("The planner is down.")

    monkeypatch.setattr(FrozenLake, "expert_action", fail)
    sizes = {"iterations": 2, "groups": 1, "group_size": 10, "filter": {"name": "none"}}
    loop = make_loop("run", [HARD_LAKE], replay={"ratio": 1, "expert": True}, **sizes)
    loop.callback = said = MessageList()
    assert [record["replay_buffer"] for record in finish(loop).records] == [0, 0]
    (message,) = [text for text in said.texts if "The planner is down." in text]
    assert message.startswith("Iteration 1: 1 of the expert's episodes ended in an error.")


def test_an_expert_that_solves_nothing_is_reported_once(make_loop, monkeypatch):
    monkeypatch.setattr(FrozenLake, "expert_action", lambda self: None)
    loop = make_loop(
        "run", [HARD_LAKE], replay={"ratio": 1, "expert": True}, iterations=2, groups=1
    )
    loop.callback = said = MessageList()
    finish(loop)
    assert sum("the expert solved none of its first" in text for text in said.texts) == 1


def test_an_environment_without_an_expert_is_refused_at_the_start():
    rl = {"algorithm": "sampo_plus", "replay": {"expert": True}}
    env = {"name": "gymnasium", "id": "FrozenLake-v1", "instructions": "Walk."}
    with pytest.raises(SettingsError, match="gymnasium has no `expert_action`"):
        check_settings({"model": {"name": "scratch"}, "env": env, "rl": rl}, "params.yaml")
