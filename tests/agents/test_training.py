"""An unchanged agent goes through the stages, and then runs against `trimtab serve`."""

import itertools
import json
import runpy
import shutil
import sys
from pathlib import Path

import httpx
import pytest

from servers import completion, free_port, serving
from services import VLLM, VLLM_FLAGS, needs_vllm
from trimtab.datasets.storage import read_episodes
from trimtab.episodes import turns_of
from workspaces import (
    STAGES,
    call,
    call_here,
    edit,
    make_workspace,
    read,
    refusal_here,
    run_stages,
    started,
    wait_for,
)

CODE = Path(__file__).with_name("parcels")
PROGRAM = runpy.run_path(str(CODE / "program.py"))
KINDS = list(itertools.product(["fish", "books"], ["north", "south"]))
TASKS = [
    {"id": f"p{n}", "goods": goods, "town": town} for n, (goods, town) in enumerate(KINDS * 64)
]
FUNCTION = {"run": "function.py:run"}
COMMAND = {"command": f"{sys.executable} -S program.py"}


def write_jsonl(path, records):
    path.write_text("".join(f"{json.dumps(each)}\n" for each in records))


def parcels(folder, agent, **sections):
    """Makes a workspace whose logs hold every possible guess equally often."""
    shutil.copytree(CODE, folder)
    write_jsonl(folder / "tasks.jsonl", TASKS)
    guesses = itertools.product(TASKS[: len(KINDS)], ["AA", "AB", "BA", "BB"])
    logs = [PROGRAM["conversation"](task, lambda m, g=g: g[len(m) // 2]) for task, g in guesses]
    write_jsonl(folder / "logs.jsonl", [{"messages": each} for each in logs])
    words = ["Van for ", "Door for ", *PROGRAM["RIGHT"]]
    shape = {"layers": 2, "width": 64, "heads": 2, "tokens": words}
    rl = {"iterations": 14, "learning_rate": 3e-4, "groups": 8, "group_size": 8}
    rl |= {"minibatch_rows": 32, "passes": 4, "entropy_coef": 0.02, "filter": {"name": "none"}}
    rl |= {"loss": {"clip_low": 0.2, "clip_high": 0.2}}
    settings = {
        "model": {"name": "scratch", "scratch": shape},
        "env": {"name": "agent", "check": "program.py:check", "tasks": "tasks.jsonl", **agent},
        "prompt": {},
        "rollout": {"max_reply_tokens": 4},
        "workers": {"episodes": 16},
        "tasks": {"validation_share": 0.15, "test_share": 0.25},
        "collect": {"source": "logs", "logs": "logs.jsonl"},
        "validate_rollouts": {"groups": 8},
        "sft": {"learning_rate": 3e-3, "epochs": 40, "batch_rows": 32, "engine": "torch"},
        "rl": rl | {"engine": "torch"},
    }
    return make_workspace(folder, **settings | sections)


def assert_has_learnt(folder):
    results = read(folder / "reports/evaluation.json")
    assert results["sft"]["success"] < 0.5
    assert results["rl"]["success"] > 0.8
    assert results["rl_vs_sft"]["low"] > 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = parcels(tmp_path_factory.mktemp("agent") / "parcels", FUNCTION)
    call(folder, "trimtab", "run")
    return folder


@pytest.mark.slow
def test_a_function_learns_and_its_champion_serves_it_unchanged(trained):
    assert_has_learnt(trained)
    port, log = free_port(), trained.parent / "log.txt"
    client = {"OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1", "OPENAI_API_KEY": "secret"}
    script = (
        f"import function, program; print(sum(program.check(t, function.run(t)) for t in {TASKS}))"
    )
    command = ["trimtab", "serve", "--engine=local", f"--port={port}"]
    with started(trained, *command, TRIMTAB_API_KEY="secret") as server:
        wait_for(lambda: server.poll() is not None or "Serving" in log.read_text(), pause=0.2)
        assert int(call(trained, "python", "-c", script, **client).stdout) > 0.8 * len(TASKS)
        assert httpx.get(f"http://127.0.0.1:{port}/v1/models").status_code == 401
        server.terminate()
        assert server.wait(30) == 0


@pytest.mark.slow
def test_a_command_learns(tmp_path):
    run_stages(folder := parcels(tmp_path / "parcels", COMMAND), *STAGES)
    assert_has_learnt(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("section", "values"),
    [
        ("rl", {"processes": 2, "engine": "deepspeed"}),
        ("rl", {"max_staleness": 1}),
        pytest.param(
            "sampler",
            {"engine": "vllm", "command": VLLM, "arguments": VLLM_FLAGS},
            marks=needs_vllm,
        ),
    ],
    ids=["two ranks", "asynchronous", "vllm"],
)
def test_other_ways_to_roll_out_train_on_the_sampled_tokens(trained, tmp_path, section, values):
    folder = shutil.copytree(trained, tmp_path / "copy")
    edit(folder, "rl", iterations=2)
    edit(folder, section, **values)
    call(folder, "trimtab", "stage", "rl")
    first, _ = read(folder / "reports/rl.jsonl")
    assert first["groups_sampled"] == 8
    assert first["tokens_trained"] == first["tokens_sampled"] > 0
    assert first["sampler_gap"] < 1e-3


def test_collect_records_the_agent_on_a_teachers_endpoint(tmp_path):
    def teach(request):
        return completion(
            PROGRAM["RIGHT"][request.body["messages"][-1]["content"][:-1].split()[-1]]
        )

    with serving(teach) as teacher:
        collect = {"source": "teacher", "teacher": {"model": "big"}, "tasks": 4, "attempts": 1}
        endpoints = {"teacher": {"url": f"{teacher.url}/v1"}}
        folder = parcels(tmp_path / "parcels", COMMAND, collect=collect, endpoints=endpoints)
        run_stages(folder, "tasks", "collect")
    episodes = read_episodes(folder / "data/demos/episodes.parquet")
    assert episodes
    assert all(episode.success and len(episode.turns) == 2 for episode in episodes)
    assert all(turn.tokens.reply for turn in turns_of(episodes))
    assert {request.body["model"] for request in teacher.requests} == {"big"}


def test_you_can_play_the_model_for_an_agent(tmp_path, monkeypatch):
    typed = iter("AB")
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    shown = call_here(parcels(tmp_path / "parcels", COMMAND), "play").output
    assert "Van for fish?" in shown
    assert "You won" in shown


def test_check_env_measures_an_agent_and_names_a_limit_that_is_too_low(tmp_path):
    folder = parcels(tmp_path / "parcels", COMMAND)
    shown = call_here(folder, "check-env", "--tasks=2", "--show=1").output
    assert "median 2 and at most 2 an episode" in shown
    assert "RL needs some, so the warm start must bring them" in shown
    assert shown.count("Van for") >= 2, "it shows an episode of the model and one of the logs"
    edit(folder, "rollout", max_prompt_tokens=2)
    assert "ended on a longer prompt" in refusal_here(folder, "check-env", "--tasks=2")


def test_check_env_fails_an_agent_that_always_crashes(tmp_path):
    folder = parcels(tmp_path / "parcels", {"command": f"sh -c '{COMMAND['command']}; exit 1'"})
    assert "4 crashed" in refusal_here(folder, "check-env", "--tasks=1")


def test_the_agent_recipe_writes_a_starter_and_keeps_the_users_files(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    write_jsonl(folder / "tasks.jsonl", TASKS)
    shown = call_here(tmp_path, "init", "mine", "--recipe=agent").output
    assert "Wrote the starter's agent.py." in shown
    assert read(folder / "tasks.jsonl") == TASKS
    assert "trimtab" not in (folder / "agent.py").read_text()
