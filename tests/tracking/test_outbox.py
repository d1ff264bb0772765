import math

import pytest
from mlflow.exceptions import MlflowException

from servers import free_port
from trimtab.errors import TransientError
from trimtab.tracking.runs import flush_pending_runs, running
from trimtab.tracking.store import open_store


def steps_of(store, run):
    return sorted(metric.step for metric in store.client.get_metric_history(run.id, "loss"))


def test_what_mlflow_missed_arrives_later_and_once(connect, capsys):
    flaky = connect()
    real = flaky.client.log_batch

    def lose_the_answer(*arguments, **options):
        real(*arguments, **options)
        raise MlflowException("connection reset")

    with running(flaky, "agent", "rl", "key", "attempt") as run:
        flaky.client.log_batch = lose_the_answer
        for step in (1, 2, 3):
            run.log_step(step, {"loss": math.nan if step == 2 else 0.5})
        run.log_text("note.txt", "kept")
    assert "5 records wait for MLflow" in capsys.readouterr().err

    flush_pending_runs(store := connect())
    assert steps_of(store, run) == [1, 2, 3]
    assert store.client.get_run(run.id).info.status == "FINISHED"
    assert [file.path for file in store.client.list_artifacts(run.id)] == ["note.txt"]
    assert not list(store.state.glob("outbox/*"))


def test_a_record_that_mlflow_will_never_take_holds_up_no_other(connect, capsys):
    with running(store := connect(), "agent", "rl", "key", "attempt") as run:
        run.tag("no <such> name", "x")
        run.log_step(1, {"loss": 1.0})
    assert "MLflow refused a record" in capsys.readouterr().err
    assert steps_of(store, run) == [1]


def test_a_crashed_run_that_was_deleted_in_mlflow_blocks_nothing(connect):
    store = connect()
    run_id = store.client.create_run(store.experiment_id("agent")).info.run_id
    (store.state / "outbox" / run_id).mkdir(parents=True)
    store.client.delete_run(run_id)
    flush_pending_runs(store)
    assert not list(store.state.glob("outbox/*"))


def test_a_server_that_is_down_is_named_without_its_password(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with (
        pytest.raises(TransientError, match=r"127\.0\.0\.1") as failure,
        open_store(tmp_path) as store,
    ):
        store.experiment_id("agent")
    assert "hunter2" not in str(failure.value)
