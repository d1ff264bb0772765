"""A host runs the sessions of many episodes. This one does so in the caller's own process."""

import sys
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from trimtab.errors import EpisodeError, SettingsError
from trimtab.rollout.session import Session, SessionFactory
from trimtab.user_code import describe


class Call(NamedTuple):
    """A method of Session, with its arguments."""

    method: str
    arguments: tuple[Any, ...] = ()


class Host(Protocol):
    capacity: int
    """How many episodes may be under way."""

    def submit(self, episode: int, call: Call) -> None:
        """An episode has one call under way at a time. Its first opens its session."""

    def collect(self, can_go_on: bool) -> dict[int, Any]:
        """Some calls' results or errors. None, if the caller `can_go_on` and the rest are slow."""

    def poll(self) -> dict[int, Any]:
        """Those that are there already."""

    def release(self, episode: int) -> None:
        """Ends the session, in whatever state it is."""


class Server:
    """Answers one episode's calls. It gives back an error in place of raising it."""

    def __init__(self, factory: SessionFactory) -> None:
        self._factory = factory
        self._session: Session | None = None

    def answer(self, call: Call) -> Any:
        try:
            self._session = self._session or self._factory()
            return getattr(self._session, call.method)(*call.arguments)
        except SettingsError as error:  # Every episode would meet it, so it ends the run.
            return SettingsError(str(error))
        except (Exception, SystemExit) as error:
            self.close()
            return EpisodeError(describe(error))

    def close(self) -> None:
        if self._session:
            with suppress(Exception):  # The error that led here is the one to report.
                self._session.close()


class InlineHost:
    capacity = sys.maxsize

    def __init__(self, factory: SessionFactory) -> None:
        factory.prepare()
        self._factory = factory
        self._servers: dict[int, Server] = {}
        self._results: dict[int, Any] = {}

    def submit(self, episode: int, call: Call) -> None:
        server = self._servers.setdefault(episode, Server(self._factory))
        self._results[episode] = server.answer(call)

    def collect(self, can_go_on: bool) -> dict[int, Any]:
        return self.poll()

    def poll(self) -> dict[int, Any]:
        results, self._results = self._results, {}
        return results

    def release(self, episode: int) -> None:
        self._results.pop(episode, None)
        if server := self._servers.pop(episode, None):
            server.close()
