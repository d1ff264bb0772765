"""A schedule on the embedded services, watched and steered through `trimtab ui`."""

import httpx
import pytest

from helpers import is_gone
from servers import free_port, serving
from services import Prefect
from workspaces import (
    NAME,
    SMALL,
    STAGES,
    call_here,
    commit_stages,
    edit,
    kill_alone,
    last_step,
    make_workspace,
    mlflow_of,
    read,
    refusal,
    runs_of,
    stage_at_work,
    started,
    wait_for,
    wait_for_checkpoint,
)

pytestmark = pytest.mark.slow
SCHEDULE = ("trimtab", "schedule", "--cron", "0 0 29 2 *", "--from-champion")


def assert_loopback(process):
    family = [process, *process.children(recursive=True)]
    sockets = [socket for each in family for socket in each.net_connections()]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


@pytest.fixture
def novice(tmp_path):
    """Its model learned so slowly that there is more to learn. The first tick registers it."""
    slowly = SMALL["rl"] | {"engine": "torch", "learning_rate": 1e-4, "iterations": 8}
    folder = make_workspace(
        tmp_path / "novice",
        tasks={"train": 256, "validation": 16, "test": 32},
        collect={"source": "expert", "tasks": 96, "attempts": 1},
        sft=SMALL["sft"] | {"engine": "torch", "epochs": 8},
        validate_rollouts={"groups": 8, "min_valid_format": 0.5},
        rl=slowly,
    )
    commit_stages(folder, *STAGES)
    return folder


def test_continuing_from_the_champion_through_a_cancellation_a_crash_and_sigterm(novice, tmp_path):
    ports, log = [free_port(), free_port()], tmp_path / "log.txt"
    ui = [
        "trimtab",
        "ui",
        "--no-browser",
        f"--mlflow-port={ports[0]}",
        f"--prefect-port={ports[1]}",
    ]
    tracking, flows = (f"http://127.0.0.1:{port}" for port in ports)
    with serving(lambda _: {}) as hook, started(novice, *ui) as pages:
        variables = {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "TRIMTAB_WEBHOOK_URL": hook.url}
        wait_for(lambda: "Ctrl-C stops the servers" in log.read_text() or pages.poll(), pause=0.3)
        for page in (tracking, flows):
            shown = httpx.get(page, headers={"Accept": "text/html"}, follow_redirects=True)
            assert "<html" in shown.text, log.read_text()
        assert_loopback(pages)
        prefect = Prefect(f"{flows}/api")

        def tick_until_rl_is_at_work(schedule):
            run = prefect.trigger()

            def has_begun():
                assert not prefect.runs("FAILED"), log.read_text()
                return "rl" in prefect.tasks(run) or schedule.poll()

            wait_for(has_begun, pause=0.3)
            wait_for(lambda: any(novice.glob(".trimtab/outbox/*")))
            wait_for_checkpoint(schedule, novice, "rl", 1)
            return run, stage_at_work(novice)

        with started(novice, *SCHEDULE, **variables) as schedule:
            assert prefect.outcome(prefect.trigger()) == "Completed", log.read_text()
            assert NAME in httpx.get(f"{tracking}/api/2.0/mlflow/registered-models/search").text

            run, stage = tick_until_rl_is_at_work(schedule)
            stage.suspend()
            assert_loopback(schedule)
            assert "schedule is busy" in refusal(novice, *SCHEDULE)
            prefect.cancel(run)
            assert prefect.outcome(run) == "Cancelled"
            stage.resume()
            wait_for(lambda: is_gone(stage.pid), seconds=20)

            crashed, _ = tick_until_rl_is_at_work(schedule)
            kill_alone(schedule)
        assert [each["id"] for each in prefect.runs("RUNNING")] == [crashed]

        with started(novice, *SCHEDULE, **variables) as schedule:
            assert prefect.outcome(crashed) == "Crashed"
            wait_for(lambda: not any(novice.glob(".trimtab/outbox/*")))
            assert runs_of(mlflow_of(novice), "rl")[0].info.status == "KILLED"
            assert prefect.tasks(crashed)["rl"]["type"] == "CRASHED"
            assert prefect.outcome(prefect.trigger()) == "Completed", log.read_text()

            prefect.trigger()
            wait_for(lambda: "on draw 2" in log.read_text() and last_step(log) == "collect")
            family = schedule.children(recursive=True)
            schedule.terminate()
            assert schedule.wait(60) == 0
            wait_for(lambda: all(is_gone(each.pid) for each in family), seconds=20)
        assert not prefect.runs("RUNNING")
        pages.terminate()
        assert pages.wait(60) == 0

    assert log.read_text().count(f"Continuing from models:/{NAME}/1, on draw 1") == 1
    assert "Traceback" not in log.read_text()
    second = mlflow_of(novice).get_model_version(NAME, "2").tags
    assert second["warm_start"] == f"models:/{NAME}/1"
    first = mlflow_of(novice).get_model_version(NAME, "1").tags
    assert second["dvc.data/tasks/train.jsonl"] != first["dvc.data/tasks/train.jsonl"]
    assert second["dvc.data/tasks/test.jsonl"] == first["dvc.data/tasks/test.jsonl"]
    evaluation = read(novice / "reports/evaluation.json")
    assert evaluation["sft"]["success"] == float(first["test.success"])
    assert (
        "crashed"
        in next(each.body for each in hook.requests if each.body["event"] == "failure")["text"]
    )


def test_a_failure_and_the_guards_events_reach_the_webhook(copy):
    edit(copy, "rl", learning_rate=1.0, iterations=2)
    with serving(lambda _: {}) as hook:
        call_here(copy, "stage", "rl", TRIMTAB_WEBHOOK_URL=hook.url)
        edit(copy, "rl", group_size=1)
        refusal(copy, "trimtab", "run", TRIMTAB_WEBHOOK_URL=hook.url)
    first, *_, last = (request.body for request in hook.requests)
    assert (first["event"], first["kind"], first["model"]) == ("guard", "rollback", NAME)
    assert last["event"] == "failure"
    assert "rl.group_size" in last["text"]
