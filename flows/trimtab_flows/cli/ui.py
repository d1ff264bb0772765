"""`trimtab ui`."""

import os
import sys
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from trimtab.errors import TrimtabError, redact_passwords
from trimtab.tracking.store import open_store
from trimtab.utils.processes import ManagedProcess, interrupt_on_signals
from trimtab.workspace import Workspace
from trimtab_flows.prefect_server import embedded_server, listen

_START_SECONDS = 200


def main(mlflow_port: int, prefect_port: int, browser: bool) -> None:
    workspace = Workspace.current()
    interrupt_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as servers:
        tracking, api = os.environ.get("MLFLOW_TRACKING_URI", ""), os.environ.get("PREFECT_API_URL")
        pages = {
            "MLflow": redact_passwords(tracking)
            if tracking.startswith("http")
            else servers.enter_context(_mlflow(workspace, mlflow_port)),
            "Prefect": redact_passwords(api).rstrip("/").removesuffix("/api")
            if api
            else servers.enter_context(embedded_server(workspace, "ui", prefect_port)),
        }
        for name, url in pages.items():
            print(f"{name:8} {url}", flush=True)
            if browser and (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
                webbrowser.open(url)
        if not (tracking.startswith("http") and api):
            print("Ctrl-C stops the servers.", flush=True)
            while True:
                time.sleep(1)
        return
    print("Stopped. The same command starts the servers again.")


@contextmanager
def _mlflow(workspace: Workspace, port: int) -> Iterator[str]:
    with listen(port, "--mlflow-port") as free:
        port = free.getsockname()[1]
    with open_store(workspace.state) as store:
        database = store.client.tracking_uri
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", "--no-serve-artifacts"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += [f"--default-artifact-root={workspace.state / 'artifacts'}"]
    # The address may hold a password, and other users of the machine can read flags.
    variables = {
        "MLFLOW_BACKEND_STORE_URI": database,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    url, log = f"http://127.0.0.1:{port}", workspace.state / "mlflow-ui.log"
    workspace.state.mkdir(exist_ok=True)
    with (
        log.open("wb") as output,
        closing(ManagedProcess(command, os.environ | variables, output)) as ui,
    ):
        if not ui.wait_until_healthy(f"{url}/health", _START_SECONDS):
            raise TrimtabError(f"MLflow's server did not start. See {log}.")
        yield url
