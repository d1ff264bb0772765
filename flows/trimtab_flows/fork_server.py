"""Imports the stages' libraries once for a whole run, which saves each stage several seconds.

DVC still starts `trimtab stage`. That command has this server fork, waits for the fork to do the
stage, and ends as it did. Where there is no server, it does the stage itself.
"""

import os
import secrets
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from trimtab.stages.context import stage_names
from trimtab.utils.processes import import_quickly
from trimtab_flows.processes import die_with_owner

SERVER = "TRIMTAB_FORK_SERVER"
"""The server's name and key. Empty, it tells a stage to do without."""


@contextmanager
def forking(stages: Sequence[str]) -> Iterator[None]:
    """For the run that owns the workspace."""
    known = [name for name in stages if name in stage_names()]
    if sys.platform != "linux" or len(known) < 2 or SERVER in os.environ:
        yield
        return
    os.environ[SERVER] = f"trimtab-{secrets.token_hex(8)} {secrets.token_hex(16)}"
    try:
        with subprocess.Popen([sys.executable, "-Pm", __name__, *known]) as server:
            try:
                yield
            finally:
                server.kill()
    finally:
        del os.environ[SERVER]


def hand_over(stage: str) -> None:
    """Returns only if the stage is this process's to do."""
    if not (server := os.environ.pop(SERVER, "")):
        return
    try:
        line = Client(**_rendezvous(server))
    except (OSError, EOFError):
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the fork too.
    try:
        line.send((stage, Path.cwd(), dict(os.environ)))
        sys.exit(line.recv())
    except (OSError, EOFError):
        sys.exit(1)


def _rendezvous(server: str) -> dict[str, Any]:
    """An abstract Unix socket, which a kill leaves no trace of."""
    name, key = server.split()
    return {"address": f"\0{name}", "authkey": key.encode()}


def _serve(stages: list[str]) -> Connection:
    """Returns only in a fork, with the line to the command that it works for."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_owner()
    with Listener(**_rendezvous(os.environ.pop(SERVER))) as listener:
        _load(stages)
        while True:
            with suppress(OSError, EOFError, AuthenticationError):
                line = listener.accept()
                with warnings.catch_warnings(action="ignore"):  # Of threads, which are all idle.
                    if not (fork := os.fork()):
                        return line
                with line:
                    line.send(int(os.waitpid(fork, 0)[1] != 0))


def _load(stages: list[str]) -> None:
    """Leaves the stages to themselves if they would fail here, or use a GPU: its driver does not
    survive a fork.
    """
    try:
        if import_quickly("torch").accelerator.is_available():
            sys.exit()
        import_quickly("trimtab_flows.cli.stage")
        for name in stages:
            import_quickly(f"trimtab.stages.{name}")
    except Exception:
        sys.exit()


def _work_for(line: Connection) -> int:
    from trimtab_flows.cli import main

    def die_with_command() -> None:
        with suppress(OSError, EOFError):
            line.recv()
        os.kill(os.getpid(), signal.SIGKILL)

    try:
        stage, folder, variables = line.recv()
    except (OSError, EOFError):
        return 1
    os.chdir(folder)
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=die_with_command, daemon=True).start()
    return main(["stage", stage])


if __name__ == "__main__":
    sys.exit(_work_for(_serve(sys.argv[1:])))
