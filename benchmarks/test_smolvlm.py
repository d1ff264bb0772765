"""Runs the published SmolVLM-256M through every stage, on a few pictures.

It takes two CPU minutes, so it is not among the tests: `pytest benchmarks/test_smolvlm.py`.
"""

import trimtab
from trimtab.models.vision import Vision

SETTINGS = {
    "model": {
        "name": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "vision": {"processor": {"do_image_splitting": False}},
    },
    "env": {"name": "frozenlake", "size": 2, "view": "image"},
    "prompt": {"history": 0, "system": "Lake", "thinking": False},
    "rollout": {"max_turns": 1, "max_reply_tokens": 10},
    "tasks": {"train": 2, "validation": 1, "test": 1, "validation_share": 0.2, "test_share": 0.2},
    "collect": {"source": "expert", "attempts": 1, "require_success": False},
    "validate_demos": {"min_episodes": 1},
    "sft": {"engine": "torch", "learning_rate": 2e-4, "epochs": 4},
    "validate_rollouts": {
        "groups": 1,
        "min_valid_format": 0,
        "min_contrast": 0,
        "max_truncated": 1,
    },
    "rl": {"engine": "torch", "algorithm": "grpo", "iterations": 1, "groups": 2, "group_size": 4},
    "compute": {"device": "cpu"},
}


def test_smolvlm_goes_through_every_stage_and_encodes_each_picture_once(tmp_path, monkeypatch):
    seen, run = [], Vision._run_tower

    def counting(self, model, images, pixels):
        seen.extend(images)
        return run(self, model, images, pixels)

    monkeypatch.setattr(Vision, "_run_tower", counting)
    result = trimtab.train(SETTINGS, output_dir=tmp_path)
    (record,) = result.history
    assert record["optimizer_steps"] >= 1
    assert record["sampler_gap"] < 1e-3
    assert result.evaluation["rl"]["valid_format"] == 1
    (turn,) = trimtab.Agent.load(result.model).play().turns
    assert len(turn.tokens.prompt) < 100, "The export must not split pictures either."
    assert 4 <= len(seen) == len(set(seen))
