"""Keeps requests and weight syncs apart, so that each reply has exactly one version."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    def __init__(self) -> None:
        self._change = threading.Condition()
        self._inside, self._is_shut = 0, False

    @contextmanager
    def passing(self) -> Iterator[None]:
        with self._change:
            self._change.wait_for(lambda: not self._is_shut)
            self._inside += 1
        try:
            yield
        finally:
            with self._change:
                self._inside -= 1
                self._change.notify_all()

    @contextmanager
    def shut(self) -> Iterator[None]:
        """Begins once all who were inside have left."""
        try:
            with self._change:
                self._is_shut = True
                self._change.wait_for(lambda: not self._inside)
            yield
        finally:
            with self._change:
                self._is_shut = False
                self._change.notify_all()
