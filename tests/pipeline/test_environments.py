"""Each recipe for a benchmark, shrunk by settings alone."""

import json

import pytest

from helpers import alfworld_folder, needs_bwrap, shared_data, webshop_settings
from workspaces import STAGES, call_here, read, run_stages

pytestmark = pytest.mark.slow
SHRUNK = {
    "model.name": "scratch",
    "model.scratch": {"layers": 1, "width": 32, "heads": 2},
    "rollout.max_turns": 3,
    "rollout.max_reply_tokens": 16,
    "rollout.max_prompt_tokens": 4000,
    "tasks": {"train": 16, "validation": 2, "test": 3},
    "collect": {"source": "expert", "tasks": 4, "attempts": 1, "require_success": False},
    "validate_demos.min_episodes": 1,
    "sft": {"learning_rate": 0.01},
    "validate_rollouts": {
        "groups": 2,
        "min_valid_format": 0,
        "max_truncated": 1,
        "min_contrast": 0,
    },
    "sampler": {},
    "rl.iterations": 1,
    "rl.groups": 2,
    "rl.group_size": 2,
    "evaluate.episodes_per_task": 2,
}


def maths():
    needs_bwrap()
    names = {"train": "gsm8k_train.jsonl.gz", "test": "math500.jsonl.gz"}
    files = {split: str(shared_data(f"math/{name}")) for split, name in names.items()}
    return {"env.tasks": files, "rollout.max_reply_tokens": 400}


OWN = {
    "alfworld": lambda: {"env.data": str(alfworld_folder("games"))},
    "webshop": lambda: {"env": webshop_settings(), "rollout.max_reply_tokens": 150},
    "math": maths,
    "sokoban-vision": lambda: {"model.scratch": SHRUNK["model.scratch"] | {"tower": {}}},
    "sql": lambda: {"env.data": str(shared_data("geoquery"))},
    **dict.fromkeys(["sokoban", "ragen-sokoban", "ragen-frozenlake", "ragen-bandit"], dict),
}


@pytest.mark.parametrize("recipe", OWN)
def test_a_published_recipe_goes_through_its_pipeline(tmp_path, recipe):
    changes = [
        f"--set={key}={json.dumps(value)}" for key, value in (SHRUNK | OWN[recipe]()).items()
    ]
    call_here(tmp_path, "init", ".", "--recipe", recipe, *changes)
    run_stages(tmp_path, "fingerprint", *STAGES)
    evaluation, (record,) = (
        read(tmp_path / "reports/evaluation.json"),
        read(tmp_path / "reports/rl.jsonl"),
    )
    result = evaluation["rl"]
    assert (result["tasks"], result["errors"], evaluation["env"]["version"][0]) == (3, 0, "1")
    assert result["pass_at_k"]["1"] == pytest.approx(result["success"])
    assert result["pass_at_k"]["2"] >= result["success"]
    assert bool(result["by_type"]) == (recipe in ("alfworld", "math"))
    assert "pass@2" in (tmp_path / "reports/index.html").read_text()
    used = (
        count for name, count in record.items() if name.startswith(("tokens_trained", "tokens_dr"))
    )
    assert sum(used) == record["tokens_sampled"] > 0
