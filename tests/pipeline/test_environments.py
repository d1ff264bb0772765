"""Each GPU recipe, shrunk by settings alone, and the worked example."""

import json
import shutil

import pytest

from helpers import ROOT, alfworld_folder, needs_bwrap, shared_data, webshop_settings
from servers import completion, serving
from workspaces import STAGES, call, edit, mlflow_of, read, run_stages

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
    **dict.fromkeys(["sokoban", "ragen-sokoban", "ragen-frozenlake", "ragen-bandit"], dict),
}


@pytest.mark.parametrize("recipe", OWN)
def test_a_published_recipe_goes_through_its_pipeline(tmp_path, recipe):
    changes = [
        f"--set={key}={json.dumps(value)}" for key, value in (SHRUNK | OWN[recipe]()).items()
    ]
    call(tmp_path, "trimtab", "init", ".", "--recipe", recipe, *changes)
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


def customer_and_judge(request):
    role = request.body["messages"][0]["content"]
    if request.body["model"] == "judge":
        return completion(f"Score: {len(request.body['messages'][1]['content']) % 11}")
    return completion(f"Oh, {role.partition('your order is ')[2][:4]}, I believe.")


def test_the_support_desk_runs_with_a_played_customer_and_a_judge(tmp_path):
    call(tmp_path, "trimtab", "init", ".")
    shutil.copytree(ROOT / "examples/support_desk", tmp_path, dirs_exist_ok=True)
    assert "expert: won 8 of 8" in call(tmp_path, "trimtab", "check-env").stdout
    typed = 'Your number?\nsettle {"order": "A0", "refund": true}\n'
    assert "did not win in 2 turns" in call(tmp_path, "trimtab", "play", typed=typed).stdout

    words = ["<tool_call>\n", "\n</tool_call>", '{"name": "', '", "arguments": {"order": "']
    edit(tmp_path, "model", name="scratch", scratch={"layers": 2, "width": 64, "tokens": words})
    edit(tmp_path, "env", customer_model="customer")
    edit(
        tmp_path,
        "rewards",
        polite={"weight": 0.3, "judge": {"model": "judge", "prompt": "Polite?"}},
    )
    edit(tmp_path, "rollout", max_prompt_tokens=2000)
    edit(tmp_path, "sft", learning_rate=5e-3, epochs=10)
    edit(tmp_path, "validate_rollouts", min_valid_format=0.5, max_truncated=0.5)
    edit(tmp_path, "rl", iterations=2)
    with serving(customer_and_judge) as server:
        edit(tmp_path, "endpoints", judge={"url": server.url}, customer={"url": server.url})
        assert "models:/support-desk/1" in call(tmp_path, "trimtab", "run").output
    evaluation = read(tmp_path / "reports/evaluation.json")
    assert evaluation["judges"]["polite"]["model"] == "judge"
    assert {"polite", "wordy", "resolved", "checked"} == set(evaluation["rl"]["rewards"])
    client = mlflow_of(tmp_path)
    run = client.get_run(client.get_model_version("support-desk", "1").run_id)
    assert run.data.params["rewards.polite.judge.prompt"] == "Polite?"
    assert 0 < run.data.metrics["reward/polite"] < 1

    edit(tmp_path, "endpoints", judge={"url": server.url + "/moved", "concurrency": 2})
    edit(tmp_path, "workers", calls=3)
    assert "Nothing to do" in call(tmp_path, "trimtab", "run").output
