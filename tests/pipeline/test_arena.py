import html
import signal
import subprocess

import psutil
import pytest

from helpers import is_gone
from workspaces import call, environment, mlflow_of, read, refusal, runs_of, wait_for

ARENA = """
seeds: [0]
budget: {env_steps: 3000}
fresh_tasks: 48
set: {rl: {engine: torch, validation: {every: 2}}}
variants:
  calm: {}
  <wild>: {rl.learning_rate: 0.5, rl.guard.action: stop}
tune: {seed: 9, choose: {rl.group_size: [4, 8]}, budget: {iterations: 2}}
"""


@pytest.mark.slow
def test_an_arena_tunes_survives_a_kill_tracks_nested_runs_and_reports(copy):
    (copy / "mine.yaml").write_text(ARENA)
    command = ["trimtab", "arena", "mine.yaml", "--jobs", "2"]
    first = subprocess.Popen(command, cwd=copy, env=environment(), stderr=subprocess.DEVNULL)

    def finished():
        return {path: path.stat().st_mtime_ns for path in copy.glob(".trimtab/arena/*/result.json")}

    wait_for(lambda: len(finished()) >= 2)
    children, before = psutil.Process(first.pid).children(recursive=True), finished()
    first.send_signal(signal.SIGTERM)
    assert first.wait(60) == 130
    wait_for(lambda: all(is_gone(child.pid) for child in children), 20)

    output = call(copy, *command).output
    assert before.items() < finished().items()
    results = read(copy / "reports/arena/mine/results.json")
    assert [each["name"] for each in results["contestants"]] == ["calm", "<wild>"]
    tuning = [run for run in results["runs"] if run["is_tuning"] and run["contestant"] == "calm"]
    calm, wild = (run for run in results["runs"] if not run["is_tuning"])
    assert calm["tuned"] == max(tuning, key=lambda run: run["last_validation_success"])["tuned"]
    assert calm["env_steps"] >= 3000
    assert calm["cpu_seconds"] > 0
    pair = results["pairs"][1]
    assert (pair["contestant"], pair["against"]) == ("<wild>", results["baseline"])
    assert (pair["last"]["verdict"], pair["last"]["covers"]) == ("behind", "tasks only")
    assert "covers tasks only" in output
    assert (calm["collapsed"], wild["collapsed"], wild["ended_by"]) == (False, True, "stop")

    (fresh,) = copy.glob(".trimtab/arena/tasks-*.jsonl")
    listed = {task["id"] for path in copy.glob("data/tasks/*.jsonl") for task in read(path)}
    assert not listed & {task["id"] for task in read(fresh)}

    page = (copy / "reports/arena/mine/index.html").read_text()
    assert "&lt;wild&gt;" in page
    assert "<wild>" not in page
    client = mlflow_of(copy)
    (parent,) = runs_of(client, "arena mine")
    (child,) = runs_of(client, "<wild>, seed 0")
    assert (parent.info.status, child.info.status) == ("FINISHED", "FINISHED")
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.data.metrics["guard/stop"] == 1
    (told,) = (text for name, text in child.data.tags.items() if name.endswith(".stop"))
    assert told in output
    assert told in html.unescape(page)


@pytest.mark.slow
def test_a_failed_run_is_reported_and_the_others_finish(copy):
    (copy / "mine.py").write_text("def broken(inputs, settings):\n    return 1 / 0\n")
    flags = ["--vary=rl.loss.name=ppo,mine.py:broken", "--seeds=0", "--iterations=1", "--jobs=2"]
    assert "division by zero" in refusal(copy, "trimtab", "arena", *flags)
    results = read(copy / "reports/arena/latest/results.json")
    assert [each["name"] for each in results["contestants"]] == ["rl.loss.name=ppo"]
    assert list(results["failures"]) == ["rl.loss.name=mine.py:broken, seed 0"]


def test_bad_flags_are_refused(trained):
    assert "The shipped arenas are" in refusal(trained, "trimtab", "arena", "absent.yaml")
    assert "takes KEY=VALUE" in refusal(trained, "trimtab", "arena", "--vary", "rl.groups")
