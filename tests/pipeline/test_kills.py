"""`kill -9`, then the same command."""

import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from helpers import is_gone
from trimtab.utils.files import write_json
from trimtab.workspace import Workspace
from trimtab_flows.dvc import reproduce
from trimtab_flows.locking import lock_workspace
from workspaces import (
    NAME,
    SMALL,
    STAGES,
    call,
    call_here,
    champion_of,
    commit_stages,
    edit,
    kill_all,
    kill_alone,
    last_checkpoint,
    last_step,
    make_workspace,
    mlflow_of,
    prefect_tasks,
    read,
    refusal,
    runs_of,
    stage_at_work,
    started,
    wait_for,
    wait_for_checkpoint,
)

# A run that is killed before the gate need not import PyTorch for it.
UNTIL_RL = ("trimtab", "run", "--until", "rl")


def untimed(folder):
    records = read(folder / "reports/rl.jsonl")
    return [{k: v for k, v in each.items() if not k.startswith("seconds")} for each in records]


def kill_during(step, run, folder):
    """Kills the run and all its processes soon after a stage, or the gate, has started."""
    log = folder.parent / "log.txt"

    def has_started():
        assert run.poll() is None, log.read_text()
        if last_step(log) != step:
            return False
        with suppress(OSError, ValueError, psutil.Error):
            return step not in STAGES or run in stage_at_work(folder).parents()

    wait_for(has_started, pause=0.005)
    time.sleep(0 if step == "tasks" else 1.5)
    kill_all([run, *run.children(recursive=True)])


def start_and_kill_during(folder, *steps):
    for step in steps:
        with started(folder, *(UNTIL_RL if step in STAGES else ("trimtab", "run"))) as run:
            kill_during(step, run, folder)


def wait_for_more_rl(run, folder):
    wait_for_checkpoint(run, folder, "rl", last_checkpoint(folder, "rl") + 4)


@pytest.mark.parametrize(
    "everywhere",
    [
        pytest.param(False, id="in training", marks=pytest.mark.quick_only),
        pytest.param(True, id="in every stage and the gate", marks=pytest.mark.slow),
    ],
)
def test_a_run_killed_in_every_way_ends_as_an_unbroken_one(request, tmp_path, everywhere):
    folder = make_workspace(tmp_path / "killed")
    if everywhere:
        start_and_kill_during(folder, "tasks", "collect", "validate_demos")
    else:
        commit_stages(folder, "tasks", "collect", "validate_demos")
    with started(folder, *UNTIL_RL) as run:
        wait_for_checkpoint(run, folder, "sft", 10)
        family = [run, *run.children(recursive=True)]
        sockets = [socket for process in family for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        kill_alone(run)
    if everywhere:
        start_and_kill_during(folder, "validate_rollouts")
    with started(folder, *UNTIL_RL) as run:
        wait_for_more_rl(run, folder)
        kill_all(family := [run, *run.children(recursive=True)])
    psutil.wait_procs(family, timeout=20)  # Plain DVC honours a lock until its holder is reaped.
    with started(folder, "dvc", "repro", SHELL="/bin/sh") as run:
        wait_for_more_rl(run, folder)
        kill_alone(run)
    with started(folder, "trimtab", "run") as run:
        wait_for_more_rl(run, folder)
        stage = stage_at_work(folder)
        stage.suspend()
        for command in (["run"], ["stage", "tasks"]):
            assert f"busy: process {run.pid}" in refusal(folder, "trimtab", *command)
        stage.kill()  # Transient, so the flow itself tries again.
        wait_for(lambda: ("rl", "Completed", 2) in prefect_tasks(folder), pause=0.3)
        if everywhere:
            kill_during("evaluate", run, folder)
        else:
            assert run.wait() == 0, (tmp_path / "log.txt").read_text()
    if everywhere:
        start_and_kill_during(folder, "gate")
        assert f"models:/{NAME}/1, the champion" in call(folder, "trimtab", "run").output

    log = (tmp_path / "log.txt").read_text()
    assert (log.count("Resuming SFT"), log.count("Resuming RL")) == (1, 3)
    states = [state for _, state, _ in prefect_tasks(folder)]
    assert "Crashed" in states
    assert "Running" not in states
    trained = request.getfixturevalue("trained")  # Another worker has trained it in the meantime.
    for file in (
        "models/sft/model.safetensors",
        "models/rl/model.safetensors",
        "reports/evaluation.json",
    ):
        assert (folder / file).read_bytes() == (trained / file).read_bytes()
    assert untimed(folder) == untimed(trained)
    client = mlflow_of(folder)
    (sft,), (rl,) = runs_of(client, "sft"), runs_of(client, "rl")
    assert sft.info.status == rl.info.status == "FINISHED"
    steps = [metric.step for metric in client.get_metric_history(rl.info.run_id, "success")]
    assert sorted(steps) == list(range(1, SMALL["rl"]["iterations"] + 1))
    assert len(client.search_model_versions(f"name = '{NAME}'")) == 1
    assert champion_of(client) == 1


def test_a_killed_dvc_process_that_is_not_reaped_yet_holds_no_lock(tmp_path):
    workspace = Workspace(make_workspace(tmp_path / "killed"))
    with subprocess.Popen(["true"]) as zombie, lock_workspace(workspace):
        wait_for(lambda: is_gone(zombie.pid))
        locks = {"write": {".trimtab/fingerprints": {"pid": zombie.pid, "cmd": "dvc repro"}}}
        write_json(workspace.root / ".dvc/tmp/rwlock", locks)
        assert reproduce(workspace, "fingerprint")


def test_a_checkpoint_of_other_settings_or_inputs_is_never_resumed_and_not_lost(restarted):
    def interrupt_after(step):
        with started(restarted, "trimtab", "stage", "rl") as run:
            wait_for_checkpoint(run, restarted, "rl", step)

    def finished_output():
        return call_here(restarted, "stage", "rl").output

    edit(restarted, "rl", iterations=6, engine="torch")
    interrupt_after(2)
    edit(restarted, "rl", learning_rate=2e-4)
    assert "Resuming" not in finished_output()

    edit(restarted, "rl", learning_rate=SMALL["rl"]["learning_rate"])
    tasks = restarted / "data/tasks/train.jsonl"
    original = tasks.read_text()
    tasks.write_text(original.partition("\n")[2])
    assert "Resuming" not in finished_output()

    tasks.write_text(original)
    assert "Resuming RL" in finished_output()


@pytest.mark.slow
@pytest.mark.parametrize("signal", [2, 15])
def test_an_interrupt_stops_every_process_without_a_traceback(restarted, signal):
    edit(restarted, "rl", learning_rate=2e-4)
    with started(restarted, *UNTIL_RL) as run:
        wait_for_checkpoint(run, restarted, "rl", 2)
        children = run.children(recursive=True)
        run.send_signal(signal)
        with suppress(subprocess.TimeoutExpired):
            run.wait(30)
        assert run.returncode == 130
        wait_for(lambda: all(is_gone(child.pid) for child in children), seconds=20)
    assert "Traceback" not in (restarted.parent / "log.txt").read_text()
