"""Runs the embedded Prefect server. Prefect's own temporary one would outlive a killed run."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException
from typing import Literal

from trimtab.errors import SettingsError, TransientError, TrimtabError, redact_passwords
from trimtab.utils.files import cache_folder
from trimtab.utils.locks import lock_database_creation
from trimtab.utils.processes import die_with
from trimtab.utils.runtime import collect_garbage_less_often, import_quickly
from trimtab.workspace import Workspace

_START_SECONDS = 200

Purpose = Literal["run", "schedule", "ui"]


@contextmanager
def prefect_api(
    workspace: Workspace, purpose: Purpose = "run", preload: Sequence[str] = ()
) -> Iterator[None]:
    """Points Prefect at the server at PREFECT_API_URL, or else at one that lasts for the block.

    While that one starts, the modules in `preload` are imported. They must not import Prefect.
    """
    # Failures reach the terminal as one message; their tracebacks go to Prefect's own log.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if url := os.environ.get("PREFECT_API_URL"):
        check_server(url)
        yield
        return
    home = workspace.state / "prefect"
    os.environ["PREFECT_HOME"] = str(home)
    with embedded_server(workspace, purpose, preload=preload) as address:
        os.environ["PREFECT_API_URL"] = f"{address}/api"
        os.environ["NO_PROXY"] = ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"]))
        try:
            yield
        finally:
            _flush()


def check_server(url: str) -> None:
    """Raises a `TransientError` if the server at PREFECT_API_URL, which is `url`, is down."""
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            message = f"Cannot reach Prefect at {url} (PREFECT_API_URL): {error}"
            raise TransientError(redact_passwords(message))


def _flush() -> None:
    """Waits for the task states and logs that Prefect sends in the background."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=10)
    APILogWorker.drain_all(timeout=10)


def listen(port: int, flag: str = "") -> socket.socket:
    """Binds a port on loopback. If that fails, the error tells the user to set `flag`."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise SettingsError(f"Cannot listen on port {port}: {error}. Set {flag}.") from error


@contextmanager
def embedded_server(
    workspace: Workspace, purpose: Purpose, port: int = 0, preload: Sequence[str] = ()
) -> Iterator[str]:
    """Runs a server for the block, and yields its address. Several may share one database."""
    home, server = workspace.state / "prefect", None
    log = home / f"{purpose}.log"
    try:
        with lock_database_creation(home / "prefect.db"):
            # The server inherits the bound socket, so that nothing can take the port first.
            with listen(port, "--prefect-port") as listener, log.open("w") as output:
                port, descriptor = listener.getsockname()[1], listener.fileno()
                variables = {
                    "PREFECT_HOME": str(home),
                    "PREFECT_UI_ENABLED": str(purpose == "ui"),
                    # Registering takes seconds, and only the UI lists the block types.
                    "PREFECT_API_BLOCKS_REGISTER_ON_START": str(purpose == "ui"),
                    "PREFECT_UI_API_URL": "/api",
                    "PREFECT_UI_STATIC_DIRECTORY": str(cache_folder("prefect-ui")),
                }
                server = subprocess.Popen(
                    [sys.executable, "-m", __name__, purpose, str(descriptor), str(os.getpid())],
                    pass_fds=[descriptor],
                    env=os.environ | variables,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C must leave it up to record the end.
                )
            for name in preload:
                import_quickly(name)
            if not _is_healthy(port):
                raise TrimtabError(f"The embedded Prefect server did not start. See {log}.")
        yield f"http://127.0.0.1:{port}"
    finally:
        if server:
            _stop(server)


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=_START_SECONDS)
    try:
        connection.request("GET", "/api/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(timeout=15)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()


def _serve(purpose: str, descriptor: int, parent: int) -> None:
    die_with(parent)
    collect_garbage_less_often()
    import uvicorn

    create_app = import_quickly("prefect.server.api.server").create_app
    # Only a schedule needs the background services, of which the scheduler is one.
    app = create_app(ephemeral=purpose == "run", webserver_only=purpose == "ui", final=True)
    config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=3)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(sys.argv[1], *map(int, sys.argv[2:]))
