"""Two environment variables move a run onto MLflow and Prefect servers."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from mlflow import MlflowClient

from workspaces import NAME, call, edit, environment, refusal, runs_of, wait_for

pytestmark = pytest.mark.slow


@contextmanager
def serving(folder, health, *command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    server = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)],
        cwd=folder,
        env=environment(PREFECT_HOME=str(folder), MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )

    def is_up():
        assert server.poll() is None
        try:
            return httpx.get(url + health).is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(is_up)
        yield url
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_run_is_tracked_and_registered_on_shared_servers(copy, tmp_path):
    mlflow = ["mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///shared.db"]
    prefect = ["prefect", "server", "start", "--analytics-off", "--no-ui"]
    edit(copy, "rl", iterations=2)
    with (
        serving(tmp_path, "/health", *mlflow) as tracking,
        serving(tmp_path, "/api/health", *prefect) as api,
    ):
        shared = {"MLFLOW_TRACKING_URI": tracking, "PREFECT_API_URL": f"{api}/api"}
        shared["PREFECT_HOME"] = str(tmp_path)
        call(copy, "trimtab", "run", **shared)
        (run,) = runs_of(MlflowClient(tracking), "rl")
        assert MlflowClient(tracking).get_model_version(NAME, "1").run_id == run.info.run_id
        (flow_run,) = httpx.post(f"{api}/api/flow_runs/filter").json()
        assert flow_run["state_name"] == "Completed"
        assert "success" in call(copy, "trimtab", "evaluate", f"models:/{NAME}/1", **shared).stdout

    edit(copy, "rl", iterations=3)
    assert "Cannot reach Prefect" in refusal(copy, "trimtab", "run", **shared)
