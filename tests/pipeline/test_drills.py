"""Things that go wrong at night. Each run must end as the unbroken one did."""

import re
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from mlflow import MlflowClient

import services
from servers import free_port
from trimtab.tracking.provenance import locked_hashes
from workspaces import (
    NAME,
    SMALL,
    call,
    call_here,
    edit,
    mlflow_of,
    read,
    runs_of,
    started,
    wait_for_checkpoint,
)

pytestmark = pytest.mark.slow
RESULTS = ("models/rl/model.safetensors", "reports/evaluation.json")


def assert_same_results(folder, trained):
    for file in RESULTS:
        assert (folder / file).read_bytes() == (trained / file).read_bytes()


def test_a_full_disk_and_then_a_truncated_checkpoint(copy, trained):
    if subprocess.call(["unshare", "--map-root-user", "--mount", "true"]):
        pytest.skip("this machine has no mount namespaces")
    script = Path(__file__).with_name("full_disk.sh")
    output = call(copy, "unshare", "--map-root-user", "--mount", "sh", script).output
    said = ["The disk is full", "Resuming RL", "is damaged", "Resuming RL", "Exported iteration"]
    assert re.search(".*".join(said), output, re.DOTALL), output
    assert "Traceback" not in output
    assert (copy / RESULTS[0]).read_bytes() == (trained / RESULTS[0]).read_bytes()


def test_training_goes_on_without_mlflow_and_the_metrics_arrive_later(restarted, trained, tmp_path):
    port, log = free_port(), tmp_path / "log.txt"
    server = partial(services.mlflow, tmp_path, f"sqlite:///{tmp_path}/m.db", tmp_path / "m", port)
    with ExitStack() as stack:
        with server() as url:
            stage = started(restarted, "trimtab", "stage", "rl", MLFLOW_TRACKING_URI=url)
            run = stack.enter_context(stage)
            wait_for_checkpoint(run, restarted, "rl", 3)
        assert run.wait() == 0, log.read_text()
    assert "records wait for MLflow" in log.read_text()
    assert (
        "out of reach" in call_here(restarted, "stage", "evaluate", MLFLOW_TRACKING_URI=url).output
    )
    assert_same_results(restarted, trained)

    with server():
        call(restarted, "dvc", "commit", "--force")
        call(restarted, "trimtab", "run", MLFLOW_TRACKING_URI=url)
        (rl,) = runs_of(client := MlflowClient(url), "rl")
        steps = [metric.step for metric in client.get_metric_history(rl.info.run_id, "success")]
    assert sorted(steps) == list(range(1, SMALL["rl"]["iterations"] + 1))
    assert rl.info.status == "FINISHED"
    assert "test.rl.success" in rl.data.metrics


def test_settings_that_change_during_a_run_are_carried_out_before_it_registers(restarted, tmp_path):
    edit(restarted, "rl", iterations=5)
    edit(restarted, "promotion", automatic=False)
    with started(restarted, "trimtab", "run") as run:
        wait_for_checkpoint(run, restarted, "rl", 1)
        edit(restarted, "rl", iterations=1)
        assert run.wait() == 0, (tmp_path / "log.txt").read_text()
    assert len(read(restarted / "reports/rl.jsonl")) == 1
    assert (
        mlflow_of(restarted).get_model_version(NAME, "2").tags["dvc.models/rl"]
        == locked_hashes(restarted)["models/rl"]
    )
