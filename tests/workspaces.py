"""Drives the real commands in real workspaces."""

import io
import json
import os
import re
import sqlite3
import subprocess
import sysconfig
import time
from contextlib import chdir, closing, contextmanager, redirect_stderr, redirect_stdout, suppress

import psutil
import pytest
from mlflow import MlflowClient
from ruamel.yaml import YAML

from helpers import is_gone
from trimtab.stages.runner import run_stage
from trimtab.workspace import Workspace
from trimtab_flows.cli import main

STAGES = ["tasks", "collect", "validate_demos", "sft", "validate_rollouts", "rl", "evaluate"]
NAME = "test-agent"
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
# Small enough to learn in ten seconds.
SMALL = {
    "model": {"name": "scratch", "scratch": {"layers": 2, "width": 64}},
    "env": {"name": "frozenlake", "size": 3},
    "prompt": {"history": 0, "system": "Lake"},
    "rollout": {"max_turns": 4, "max_reply_tokens": 8},
    "tasks": {"train": 512, "validation": 64, "test": 128},
    "collect": {
        "tasks": 256,
        "attempts": 4,
        "constrained": True,
        "think_tokens": 0,
        "temperature": 4,
    },
    "sft": {"learning_rate": 3e-3, "epochs": 6, "batch_rows": 32},
    "rl": {
        "iterations": 20,
        "learning_rate": 1e-3,
        "groups": 16,
        "minibatch_rows": 128,
        "loss": {"clip_low": 0.03, "clip_high": 0.04},
    },
    "registry": {"name": NAME},
    "tracking": {"max_traces": 8},
    "promotion": {"max_tasks": 256},
    "checkpoints": {"time_share": 0.5},
}


def environment(**extra):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    return os.environ | {"PATH": path} | extra


def call(folder, *command, check=True, typed="", **variables):
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment(**variables),
        input=typed,
        capture_output=True,
        text=True,
    )
    done.output = done.stdout + done.stderr
    assert not check or done.returncode == 0, done.output
    return done


def refusal(folder, *command, **variables):
    done = call(folder, *command, check=False, **variables)
    assert done.returncode != 0, done.output
    assert "Traceback" not in done.output
    return done.output


def call_here(folder, *words, code=0, **variables):
    """Runs a `trimtab` command in this process, which saves the seconds that its imports take.

    Commands that start Prefect or handle signals need `call`.
    """
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, chdir(folder):
        for name, value in variables.items():
            patch.setenv(name, value)
        with redirect_stdout(out), redirect_stderr(err):
            found = main(list(map(str, words)))
    done = subprocess.CompletedProcess(words, found, out.getvalue(), err.getvalue())
    done.output = done.stdout + done.stderr
    assert done.returncode == code, done.output
    return done


def refusal_here(folder, *words, **variables):
    return call_here(folder, *words, code=1, **variables).output


def changes_for(**sections):
    return [f"--set={key}={json.dumps(value)}" for key, value in (SMALL | sections).items()]


def make_workspace(folder, **sections):
    call_here(folder.parent, "init", folder.name, "--recipe", "tiny", *changes_for(**sections))
    return folder


def edit(folder, section, **values):
    params = YAML().load(folder / "params.yaml")
    params.setdefault(section, {}).update(values)
    YAML().dump(params, folder / "params.yaml")


def run_stages(folder, *stages):
    """In this process, which has PyTorch loaded already."""
    for stage in stages:
        with chdir(folder):
            run_stage(stage, Workspace(folder))


def commit_stages(folder, *stages):
    """Runs stages in this process and records them in DVC, so that a later run skips them."""
    run_stages(folder, "fingerprint", *stages)
    call(folder, "dvc", "commit", "--force", "fingerprint", *stages)


def read(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    return json.loads(path.read_text())


def outputs(folder):
    """When each output was last written."""
    files = (file for top in ("data", "models", "reports") for file in (folder / top).rglob("*"))
    return {
        str(file.relative_to(folder)): file.stat().st_mtime_ns for file in files if file.is_file()
    }


def mlflow_of(folder):
    return MlflowClient(f"sqlite:///{folder / '.trimtab/mlflow.db'}")


def runs_of(client, name):
    experiment = client.get_experiment_by_name(NAME).experiment_id
    return client.search_runs([experiment], f"run_name = '{name}'")


def prefect_tasks(folder):
    with closing(sqlite3.connect(folder / ".trimtab/prefect/prefect.db")) as database:
        query = "select name, state_name, run_count from task_run order by start_time"
        return database.execute(query).fetchall()


def wait_for(condition, seconds=300, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


@contextmanager
def started(folder, *command, **variables):
    with (folder.parent / "log.txt").open("a") as log:
        process = psutil.Popen(
            command, cwd=folder, env=environment(**variables), stdout=log, stderr=log
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_all([*process.children(recursive=True), process])
        process.wait()


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_alone(process):
    """Kills only the command itself, and waits for its children to follow."""
    children = process.children(recursive=True)
    assert children
    process.kill()
    process.wait()
    wait_for(lambda: all(is_gone(child.pid) for child in children), seconds=20)


def last_step(log):
    steps = re.findall(r"==> (\w+)", log.read_text())
    return steps[-1] if steps else None


def stage_at_work(folder):
    """By its lock: whether a shell stands between DVC and the stage depends on $SHELL."""
    return psutil.Process(int((folder / ".trimtab/stage.lock").read_text()))


def last_checkpoint(folder, stage):
    """Returns the highest step that has a checkpoint, or -1."""
    with suppress(FileNotFoundError):
        found = folder.glob(f".trimtab/checkpoints/{stage}-*/step-*")
        return max((int(path.name.strip("step-+")) for path in found), default=-1)
    return -1


def wait_for_checkpoint(process, folder, stage, step):
    def saved():
        assert process.poll() is None, (folder.parent / "log.txt").read_text()
        return last_checkpoint(folder, stage) >= step

    wait_for(saved)


def champion_of(client):
    return int(client.get_model_version_by_alias(NAME, "champion").version)
