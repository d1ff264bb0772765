import math
import random

import pytest
import torch

from helpers import LIMITS, lake_task, make_episode, make_policy, make_rollouts
from trimtab.algorithms.losses import LossInputs
from trimtab.algorithms.settings import AdvantageSettings
from trimtab.episodes import Group, Row, Task, episodes_of, turns_of
from trimtab.rollout.actors import local_actor
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import make_engine
from trimtab.training.metrics import (
    RatioStats,
    echo_trap_signs,
    extract_reasoning,
    few_peers_warning,
    rollout_metrics,
    template_metrics,
)
from trimtab.training.settings import CheckpointSettings, SFTSettings
from trimtab.training.sft import train_sft

LETTERS = {"PG": "ab", "GP": "cd", "P_G": "ef"}


def sample_reasoning(folder, letters_for):
    """Teaches a model to think four random letters, and lets it play."""
    policy, rng = make_policy(), random.Random(0)
    rows = [
        Row.of_turn(
            policy.chat_tokenizer.encode_prompt(
                [{"role": "system", "content": "Lake"}, {"role": "user", "content": lake}]
            ),
            policy.chat_tokenizer.encode_reply(f"<think>{thought}</think><action>up</action>"),
        )
        for lake in [*LETTERS] * 32
        for thought in ["".join(rng.choices(letters_for(lake), k=4))]
    ]
    settings = SFTSettings(engine="torch", learning_rate=1e-2, epochs=25)
    checkpoints = Checkpoints(folder, CheckpointSettings())
    train_sft(make_engine(policy.logprob_model, settings), rows, settings, 0, checkpoints)
    limits = LIMITS.model_copy(update={"max_turns": 1, "max_reply_tokens": 16})
    groups = make_rollouts(limits=limits).rollout(
        local_actor(policy, limits, 1.0), [*map(lake_task, LETTERS)], 16, 0
    )
    turns = turns_of(episodes_of(groups))
    thoughts = extract_reasoning(turns, policy.chat_tokenizer)
    for turn in (turn for turn in turns if turn.valid):
        (thought,) = extract_reasoning([turn], policy.chat_tokenizer)
        assert turn.reply.startswith(
            f"<think>{policy.chat_tokenizer.decode_reply(thought.ids)}</think>"
        )
    assert len({thought.ids for thought in thoughts}) > 20
    return template_metrics(thoughts, policy.logprob_model, 8, 48, 0)


def test_mutual_information_tells_varied_templates_from_reasoning_about_the_prompt(tmp_path):
    specific = sample_reasoning(tmp_path / "a", LETTERS.get)
    template = sample_reasoning(tmp_path / "b", lambda _: "abcdef")
    assert template["conditional_entropy"] > specific["conditional_entropy"] > 0.5
    assert abs(template["mi"]) < 0.1 < 0.8 < specific["mi"] <= math.log(3)
    assert template["retrieval_accuracy"] < 0.7 < 0.9 < specific["retrieval_accuracy"]


def test_each_row_falls_in_the_bucket_of_its_advantage_ratio_and_entropy():
    def column(*values):
        return torch.tensor(values)[:, None].expand(-1, 2)

    logp = column(-1.0, -1.0, -1.0)
    old_logp, ref_logp = logp - column(-0.5, 0.5, 0.1), logp + column(1.0, 1.0, 0.0)
    inputs = LossInputs(
        logp, old_logp, column(-1, 1, -1), logp < 0, ref_logp, column(0.1, 0.9, 0.1)
    )
    stats = RatioStats.from_sums(RatioStats.sums(inputs, 0.45).tolist())
    measured = {name: value for name, value in (stats + RatioStats()).metrics().items() if value}
    assert measured == pytest.approx(
        {
            **dict.fromkeys(["out_of_bounds_low", "out_of_bounds_high"], 1 / 3),
            **dict.fromkeys(["kl_share/neg_fell_sure", "kl_share/pos_rose_unsure"], 0.5),
        }
    )
    assert set(RatioStats().metrics().values()) == {0}


def test_a_state_counts_as_revisited_only_within_its_group():
    def group(*states):
        return Group(Task("task", {}), tuple(make_episode([0, 0], states=own) for own in states))

    assert rollout_metrics([group("ab", "ac"), group("bc", "de")])["revisited_share"] == 2 / 8
    assert rollout_metrics([group("ab", "ac"), group("ab", "ab")])["peer_share"] == 2 / 4


def test_a_step_advantage_without_peers_gets_one_warning():
    def warned_at(shares, **settings):
        records = [{"iteration": at, "peer_share": each} for at, each in enumerate(shares, 1)]
        advantage = AdvantageSettings(**{"name": "gigpo"} | settings)
        return [
            at for at in range(1, len(shares) + 1) if few_peers_warning(records[:at], advantage)
        ]

    assert warned_at([0, 0.1, 0, 0, 0.9, 0, 0, 0]) == [3]
    assert warned_at([0.5, 0, 0, 0.5]) == warned_at([0] * 4, name="grpo") == []


def test_the_echo_traps_signs_are_measured_against_the_first_ten_iterations():
    start = [{"reward_std": 0.4, "grad_norm": 1, "entropy": 0.9}] * 10
    now = {"reward_std": 0.1, "grad_norm": 5, "entropy": 0.4}
    assert echo_trap_signs([*start, now]) == pytest.approx(
        {"reward_std_vs_start": 0.25, "grad_norm_vs_start": 5, "entropy_change": -0.5}
    )
