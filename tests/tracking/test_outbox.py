import math

from mlflow.exceptions import MlflowException

from trimtab.tracking.runs import running, settle_runs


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

    settle_runs(store := connect())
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
