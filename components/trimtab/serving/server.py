"""Runs the HTTP server in a background thread, which leaves the calling thread to the model."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvicorn

from trimtab.errors import SettingsError
from trimtab.serving.app import Session, build_app

Result = TypeVar("Result")

# Longer than any client's, which could otherwise send a request just as its connection closes.
_KEEP_ALIVE_SECONDS = 3600

# Requests that are still open when the server stops are cancelled, which is no error.
logging.getLogger("uvicorn.error").addFilter(
    lambda record: not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)
)


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket, or raises a SettingsError that says why there is none."""
    try:
        listener = socket.create_server((host, port), backlog=2048)
    except (OSError, OverflowError) as error:
        raise SettingsError(f"Cannot listen on {host}:{port}: {error}.") from error
    # Connections inherit this. Without it, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class ApiServer:
    """Listens until `close` is called.

    Args:
        find_session: Returns the session of a key, or raises an ApiError.
        host: The address to listen on.
        port: The port, or 0 for any free one.
    """

    def __init__(
        self, find_session: Callable[[str], Session], host: str = "127.0.0.1", port: int = 0
    ) -> None:
        listener = listen(host, port)
        self.url = f"http://{host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            build_app(find_session),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server, self._loop = uvicorn.Server(config), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, args=[listener], daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Starts a coroutine in the server's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        if threading.current_thread() is not self._thread:
            self._thread.join(5)

    def _serve(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([listener]))
