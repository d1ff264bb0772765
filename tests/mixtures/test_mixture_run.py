"""One run on a built-in environment, a user's own and an unchanged agent, and the commands."""

import json
from contextlib import chdir
from dataclasses import replace

import pytest

import trimtab
from helpers import ROOT
from trimtab.arena.runs import draw_fresh_tasks
from trimtab.datasets.storage import read_episodes
from trimtab.datasets.tasks import read_tasks
from trimtab.doctor import Doctor
from trimtab.errors import SettingsError
from trimtab.models.card import ModelCard
from trimtab.registry.gate_evaluation import GateEvaluation
from trimtab.settings import check_settings, dump_yaml, load_settings
from trimtab.stages.context import Context
from trimtab.stages.continual import choose_logs, choose_tasks, read_logs
from trimtab.tracking.charts import curve
from trimtab.utils.files import read_json, write_jsonl
from trimtab.workspace import Workspace
from trimtab_flows.cli import main

AGENT = """
import json, os, urllib.request

def run(task):
    body = {"model": "any", "messages": [{"role": "user", "content": task["word"]}]}
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer)["choices"][0]["message"]["content"] == "yes"
"""
PARTS = {
    "lake": {
        "weight": 2,
        "env": {"name": "frozenlake", "size": 3},
        "prompt": {"history": 0, "system": "Lake"},
    },
    "guess": {
        "env": {"name": f"{ROOT}/examples/guess.py:Guess"},
        "prompt": {"history": 0, "system": "Guess", "thinking": False},
        "rollout": {"max_turns": 2},
        "collect": {"require_success": False},
    },
    "bot": {
        "env": {"name": "agent", "run": "bot.py:run", "tasks": "tasks.jsonl"},
        "rollout": {"max_reply_tokens": 5},
        "collect": {"source": "logs", "logs": "logs.jsonl"},
    },
}
SETTINGS = {
    "seed": 0,
    "model": {"name": "scratch", "scratch": {"layers": 1, "width": 32}},
    "env": {"name": "mix", "parts": PARTS},
    "prompt": {},
    "rollout": {"max_turns": 3, "max_reply_tokens": 8},
    "rewards": {},
    "tasks": {"train": 16, "validation": 2, "test": 3},
    "collect": {"source": "expert", "attempts": 1},
    "validate_demos": {},
    "sft": {"engine": "torch", "learning_rate": 1e-2, "epochs": 6},
    "validate_rollouts": {
        "groups": 2,
        "min_valid_format": 0,
        "min_contrast": 0,
        "max_truncated": 1,
    },
    "rl": {"engine": "torch", "iterations": 2, "groups": 4, "group_size": 2, "algorithm": "grpo"},
    "evaluate": {},
    "workers": {"episodes": 2},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    (folder / "bot.py").write_text(AGENT)
    write_jsonl(folder / "tasks.jsonl", ({"id": n, "word": f"w{n}"} for n in range(60)))
    chats = (
        [{"role": "user", "content": f"v{n}"}, {"role": "assistant", "content": "yes"}]
        for n in range(8)
    )
    (folder / "logs.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in chats))
    (folder / "params.yaml").write_text(dump_yaml(SETTINGS))
    with chdir(folder):
        return folder, trimtab.train("params.yaml", output_dir=folder)


@pytest.fixture
def command(trained, monkeypatch, capsys):
    monkeypatch.chdir(trained[0])

    def run(line, code=0):
        returned = main(line.split())
        output = "".join(capsys.readouterr())
        assert returned == code, output
        return output

    return run


def test_every_output_scores_each_part(trained):
    folder, result = trained
    assert [result.history[0][f"env/{name}/groups_sampled"] for name in PARTS] == [2, 1, 1]
    assert [step for step, _ in curve(result.history, "env/bot/validation_success")] == [0, 2]
    for model in ("base", "sft", "rl"):
        by_env = result.evaluation[model]["by_env"]
        assert {name: own["tasks"] for name, own in by_env.items()} == dict.fromkeys(PARTS, 3)
    assert result.evaluation["rl_vs_sft"]["by_env"].keys() == PARTS.keys()
    assert read_json(folder / "reports/collect.json")["by_env"]["bot"]["kept"] == 8
    for stage, check in (("demos", "tags"), ("rollouts", "contrast")):
        checks = read_json(folder / f"reports/validation/{stage}/verdict.json")["checks"]
        assert {f"{name}/{check}" for name in PARTS} <= checks.keys()
    page = (folder / "reports/index.html").read_text()
    assert "Parts of the mixture" in page
    assert all(f"Validation success: {name}" in page for name in PARTS)


def test_each_part_keeps_its_prompts_and_limits(trained, command):
    def episodes(part):
        lines = command(f"episodes --model base --json --part {part}").splitlines()
        return list(map(json.loads, lines))

    for part, turns, tokens, first in (("lake", 3, 8, "Lake"), ("guess", 2, 8, "Guess")):
        assert max(len(each["turns"]) for each in episodes(part)) == turns
        for turn in (each["turns"][0] for each in episodes(part)):
            assert (turn["reply_tokens"], turn["messages"][0]["content"]) == (tokens, first)
    assert {each["turns"][0]["reply_tokens"] for each in episodes("bot")} == {5}
    demos = read_episodes(trained[0] / "data/demos/episodes.parquet")
    assert len({each.turns[0].tokens.tokenizer for each in demos}) == len(PARTS)
    card = ModelCard.read(trained[1].model)
    assert [card.for_part(name, "").prompt.format for name in PARTS] == ["tags", "tags", "tools"]


def test_an_agent_plays_the_part_that_it_is_told(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    agent = trimtab.Agent.load(trained[1].model)
    with pytest.raises(SettingsError, match="Name a part with part=: bot, guess, lake"):
        agent.reply("Hello")
    assert isinstance(agent.reply("w1", part="bot"), str)
    assert agent.play(part="lake").turns[0].messages[0]["content"] == "Lake"


def test_the_model_is_evaluated_on_one_part_alone_with_that_parts_prompts(trained):
    alone = {key: SETTINGS[key] for key in ("model", "rollout", "tasks")}
    alone |= {"env": PARTS["lake"]["env"], "prompt": {"system": "Longer than the limit. " * 200}}
    assert "prompt_limit" not in trimtab.evaluate(trained[1].model, alone)["stop_reasons"]


def test_the_commands_take_a_mixture_or_say_what_to_pass(trained, command):
    assert "Part lake (frozenlake)" in command("check-env --part lake --tasks 2 --show")
    assert "Did you mean 'lake'?" in command("check-env --part lak", 1)
    assert "Name a part with --part: bot, guess, lake" in command("play", 1)
    assert "Task lake/" in command("play --part lake --model models/rl")
    assert "--part" in command("import logs.jsonl --out a.parquet --show", 1)
    assert "yes" in command("import logs.jsonl --out a.parquet --show --part bot")
    assert "Name a part with --part" in command("serve models/rl --engine local --port 0", 1)
    assert "  part guess: " in command("compare models/sft models/rl")


@pytest.fixture
def context(trained, monkeypatch):
    monkeypatch.chdir(folder := trained[0])
    context = Context("tasks", Workspace(folder), load_settings(folder / "params.yaml"))
    with context.build:
        yield context


def test_the_doctor_tries_each_part(context):
    checks = Doctor(context).checks()
    assert checks["settings"]() == "grpo on bot (25%), guess (25%), lake (50%)"
    note = checks["demonstrations"]()
    assert all(f"{name}: the first few gave" in note for name in PARTS)


def test_the_gate_and_the_arena_draw_held_out_tasks_of_every_part(context):
    trained_on = {task.id for task in context.tasks("train")}
    promotion = context.settings.promotion.model_copy(update={"tasks": 9})
    settings = context.settings.model_copy(update={"promotion": promotion})
    gate = GateEvaluation(replace(context, settings=settings), None, "1").tasks
    assert all({task.part for task in gate[at : at + 3]} == PARTS.keys() for at in (0, 3, 6))
    fresh = read_tasks(draw_fresh_tasks(context, 6))
    assert {task.part for task in fresh} == PARTS.keys()
    assert not any(task in fresh for task in context.tasks("validation"))
    assert trained_on.isdisjoint(task.id for task in gate + fresh)


def test_continual_learning_knows_what_each_part_was_trained_on(trained, context):
    model = SETTINGS["model"] | {"warm_start": str(trained[1].model)}
    settings = check_settings(SETTINGS | {"model": model, "continual": {"enabled": True}}, "test")
    lists, mix = choose_tasks(later := replace(context, settings=settings))
    assert lists["test"] == context.tasks("test")
    assert {task.part for task in mix.earlier} == {task.part for task in mix.new} == PARTS.keys()
    assert choose_logs(later, "bot", read_logs(later, "bot")[0].kept)[1] == "no new logs"
