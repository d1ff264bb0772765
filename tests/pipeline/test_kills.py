"""`kill -9`, then the same command."""

import subprocess
from contextlib import suppress

import pytest

from helpers import is_gone
from workspaces import (
    NAME,
    SMALL,
    call,
    edit,
    kill_all,
    kill_alone,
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


def untimed(folder):
    records = read(folder / "reports/rl.jsonl")
    return [{k: v for k, v in each.items() if not k.startswith("seconds")} for each in records]


def test_a_run_killed_in_every_way_ends_as_an_unbroken_one(trained, tmp_path):
    folder = make_workspace(tmp_path / "killed")
    with started(folder, "trimtab", "run") as run:
        wait_for_checkpoint(run, folder, "sft", 10)
        family = [run, *run.children(recursive=True)]
        sockets = [socket for process in family for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        kill_alone(run)
    with started(folder, "trimtab", "run") as run:
        wait_for_checkpoint(run, folder, "rl", 5)
        kill_all([run, *run.children(recursive=True)])
    with started(folder, "dvc", "repro", SHELL="/bin/sh") as run:
        wait_for_checkpoint(run, folder, "rl", 12)
        kill_alone(run)
    with started(folder, "trimtab", "run") as run:
        wait_for_checkpoint(run, folder, "rl", 21)
        stage = stage_at_work(folder)
        stage.suspend()
        for command in (["run"], ["stage", "tasks"]):
            assert f"busy: process {run.pid}" in refusal(folder, "trimtab", *command)
        stage.kill()  # Transient, so the flow itself tries again.
        assert run.wait() == 0, (tmp_path / "log.txt").read_text()

    log = (tmp_path / "log.txt").read_text()
    assert (log.count("Resuming SFT"), log.count("Resuming RL")) == (1, 3)
    assert ("rl", "Completed", 2) in prefect_tasks(folder)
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


def test_a_checkpoint_of_other_settings_or_inputs_is_never_resumed_and_not_lost(copy):
    def interrupt_after(step):
        with started(copy, "trimtab", "stage", "rl") as run:
            wait_for_checkpoint(run, copy, "rl", step)

    def finished_output():
        return call(copy, "trimtab", "stage", "rl").output

    edit(copy, "rl", iterations=8)
    interrupt_after(2)
    edit(copy, "rl", learning_rate=2e-4)
    assert "Resuming" not in finished_output()

    edit(copy, "rl", learning_rate=SMALL["rl"]["learning_rate"])
    tasks = copy / "data/tasks/train.jsonl"
    original = tasks.read_text()
    tasks.write_text(original.partition("\n")[2])
    assert "Resuming" not in finished_output()

    tasks.write_text(original)
    assert "Resuming RL" in finished_output()


@pytest.mark.slow
@pytest.mark.parametrize("signal", [2, 15])
def test_an_interrupt_stops_every_process_without_a_traceback(copy, signal):
    edit(copy, "rl", learning_rate=2e-4)
    with started(copy, "trimtab", "run") as run:
        wait_for_checkpoint(run, copy, "rl", 2)
        children = run.children(recursive=True)
        run.send_signal(signal)
        with suppress(subprocess.TimeoutExpired):
            run.wait(30)
        assert run.returncode == 130
        wait_for(lambda: all(is_gone(child.pid) for child in children), seconds=20)
    assert "Traceback" not in (copy.parent / "log.txt").read_text()
