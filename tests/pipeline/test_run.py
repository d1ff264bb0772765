"""What one `trimtab run` leaves behind."""

import json
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from ruamel.yaml import YAML
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab
from helpers import ROOT
from workspaces import (
    NAME,
    SMALL,
    STAGES,
    call,
    call_here,
    mlflow_of,
    prefect_tasks,
    read,
    refusal_here,
    runs_of,
)

ITERATIONS = SMALL["rl"]["iterations"]
EACH_ITERATION = """success valid_format reward_std entropy grad_norm kl_old kl_reference
    clip_fraction groups_kept staleness_mean staleness_max tokens_sampled tokens_trained
    seconds_rollout seconds_scoring seconds_update"""


@pytest.fixture
def trained(first_run):
    """The workspace itself, where other files get a copy."""
    return first_run / "original/with a space"


def test_every_test_episode_is_stored_and_some_are_traces(trained):
    evaluation = read(trained / "reports/evaluation.json")
    for model in ("base", "sft", "rl"):
        failed = call_here(trained, "episodes", "--model", model, "--failed", "--json").stdout
        assert len(failed.splitlines()) == round(128 * (1 - evaluation[model]["success"]))
    client = mlflow_of(trained)
    (run,) = runs_of(client, "rl")
    traces = client.search_traces(locations=[run.info.experiment_id], run_id=run.info.run_id)
    assert len(traces) == SMALL["tracking"]["max_traces"]


def test_the_model_learned(trained):
    evaluation = read(trained / "reports/evaluation.json")
    base, sft, rl = (evaluation[name] for name in ("base", "sft", "rl"))
    assert base["valid_format"] < 0.1 < 0.9 < min(sft["valid_format"], rl["valid_format"])
    assert rl["low"] < rl["success"] < rl["high"]
    assert rl["tasks"] == 128
    assert evaluation["rl_vs_sft"]["difference"] == pytest.approx(rl["success"] - sft["success"])
    assert evaluation["rl_vs_sft"]["low"] > 0
    # The grid shows the whole lake, and lakes are split apart.
    assert evaluation["observations"]["also_in_training"] == 0
    assert evaluation["observations"]["distinct"] > 128


def test_the_terminal_ends_with_results_and_where_to_look(trained):
    output = (trained.parent / "output.txt").read_text()
    assert f"{read(trained / 'reports/evaluation.json')['rl']['success']:.1%}" in output
    assert f"models:/{NAME}/1, the champion" in output
    assert "reports/index.html" in output
    assert "Warning" not in output
    assert "Traceback" not in output


def test_the_log_has_one_record_per_iteration_and_validates_the_first_and_last_policy(trained):
    records = read(trained / "reports/rl.jsonl")
    assert [record["iteration"] for record in records] == list(range(1, ITERATIONS + 1))
    validated = [record["iteration"] for record in records if "validation_success" in record]
    assert validated == [1, 10, 20]
    assert max(record["optimizer_steps"] for record in records) > 1


def test_mlflow_has_the_curves_the_lineage_and_episodes_to_read(trained):
    client = mlflow_of(trained)
    (run,) = runs_of(client, "rl")
    for name in EACH_ITERATION.split():
        steps = [metric.step for metric in client.get_metric_history(run.info.run_id, name)]
        assert sorted(steps) == list(range(1, ITERATIONS + 1)), name
    assert run.info.status == "FINISHED"
    assert run.data.params["rl.advantage.gamma"] == "0.95"
    (warm_start,) = YAML().load(trained / "dvc.lock")["stages"]["sft"]["outs"]
    assert run.data.tags["dvc.models/sft"] == warm_start["md5"]
    assert run.data.tags["version.code"] == read(trained / ".trimtab/fingerprints/rl.json")["code"]
    assert "test.rl_vs_sft.low" in run.data.metrics
    episodes = client.download_artifacts(run.info.run_id, "episodes/validation-0020.txt")
    assert "<action>" in Path(episodes).read_text()


def test_prefect_ran_each_stage_as_a_task(trained):
    done = [(name, "Completed", 1) for name in [*STAGES, "register"]]
    assert prefect_tasks(trained) == [*done, ("gate", "Promoted", 1), ("prune", "Completed", 1)]


def test_the_first_version_is_champion_and_carries_its_lineage_and_verdict(trained):
    tags = mlflow_of(trained).get_model_version_by_alias(NAME, "champion").tags
    for stage in YAML().load(trained / "dvc.lock")["stages"].values():
        assert all(tags[f"dvc.{out['path']}"] == out["md5"] for out in stage["outs"])
    assert {"version.code", "version.torch", "env.version", "warm_start"} <= tags.keys()
    assert (tags["gate.verdict"], tags["gate.against"]) == ("promoted", "none")
    assert "meets its floor" in tags["gate.reasons"]


def test_the_champion_loads_with_pyfunc_and_replies_as_the_agent_does(trained, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{trained / '.trimtab/mlflow.db'}")
    model = mlflow.pyfunc.load_model(f"models:/{NAME}@champion")
    turn = trimtab.Agent.load(trained / "models/rl").play().turns[0]
    chat = {"messages": list(turn.messages)}
    assert model.predict([turn.observation, chat]) == [turn.reply] * 2
    assert model.predict(pd.DataFrame([chat])) == model.predict(chat) == [turn.reply]
    heated = [model.predict(chat, {"temperature": 9.0, "seed": seed}) for seed in (1, 1, 2)]
    assert heated[0] == heated[1] != heated[2]
    with pytest.raises(trimtab.TrimtabError, match="should be text"):
        model.predict([3])


def test_dvc_shows_the_metrics_and_plots(trained):
    assert "rl_vs_sft" in call(trained, "dvc", "metrics", "show", "--json").stdout
    plots = json.loads(call(trained, "dvc", "plots", "show", "--json").stdout)["data"]
    assert "reports/plots/validation_success.csv" in plots


def test_git_sees_only_the_files_that_define_the_run_and_one_checkpoint_is_left(trained):
    untracked = call(trained, "git", "ls-files", "--others", "--exclude-standard").stdout.split()
    assert set(untracked) == {".gitignore", "dvc.lock", "dvc.yaml", "params.yaml"}
    (kept,) = (trained / ".trimtab/checkpoints").iterdir()
    assert [path.name for path in kept.glob("step-*")] == ["step-00000020"]


def test_the_export_is_an_ordinary_hugging_face_folder(trained):
    tokenizer = AutoTokenizer.from_pretrained(trained / "models/rl")
    model = AutoModelForCausalLM.from_pretrained(trained / "models/rl")
    chat = [{"role": "system", "content": "Lake"}, {"role": "user", "content": "PG_\n___\n___"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0])
    assert reply.endswith("</action><|end|>")


def test_the_registered_model_scores_what_the_report_says(trained):
    printed = call_here(trained, "evaluate", f"models:/{NAME}@challenger", "--json").stdout
    report = read(trained / "reports/evaluation.json")
    assert json.loads(printed) == report["rl"] | {"env": report["env"], "judges": {}}
    assert "challenger is 1" in refusal_here(trained, "evaluate", f"models:/{NAME}/7")


def test_an_agent_plays_from_a_folder_or_the_registry_with_its_own_prompt(trained, monkeypatch):
    monkeypatch.chdir(trained)
    episode = trimtab.Agent.load(f"models:/{NAME}/1").play()
    assert episode == trimtab.Agent.load(trained / "models/rl").play()
    assert episode.turns[0].messages[0] == {"role": "system", "content": "Lake"}
    assert all(turn.valid for turn in episode.turns)


def test_watching_a_model_and_the_example_print_episodes(trained):
    assert "<action>" in call_here(trained, "play", "--model", "models/rl").stdout
    assert "Won " in call(trained, sys.executable, ROOT / "examples/play_agent.py").stdout


def test_the_manuals_three_lines_play_the_champion(trained, monkeypatch, capsys):
    monkeypatch.chdir(trained)
    manual = (ROOT / "docs/operating.md").read_text(encoding="utf-8")
    exec(manual.partition("```python")[2].partition("```")[0].replace("trimtab-agent", NAME))
    assert capsys.readouterr().out in ("True\n", "False\n")
