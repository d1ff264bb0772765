"""Owns the server and the workers of a user's agent, which last across rollouts."""

import copy
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Self

from trimtab.callbacks import Callback
from trimtab.harness.pool import KEY_PREFIX, AgentPool
from trimtab.harness.recorder import EpisodeRecorder
from trimtab.harness.runner import AgentFactory
from trimtab.rollout.settings import WorkerSettings
from trimtab.serving.protocol import ApiError
from trimtab.serving.relay import Relay, relays_by_model
from trimtab.serving.server import ApiServer
from trimtab.utils.settings import Endpoint


class AgentServer(ApiServer):
    """Serves the APIs on loopback to its own workers. A key belongs to one episode at a time."""

    def __init__(
        self, factory: AgentFactory, workers: WorkerSettings, forward: Mapping[str, Relay]
    ) -> None:
        self.forward, self.messages = forward, deque[str]()
        self.episodes: dict[str, EpisodeRecorder] = {}
        super().__init__(self._find_episode)
        try:
            self.pool = AgentPool(factory, workers, self.url)
        except BaseException:
            super().close()
            raise

    def close(self) -> None:
        self.pool.close()
        super().close()

    def _find_episode(self, key: str) -> EpisodeRecorder:
        if key in self.episodes:
            return self.episodes[key]
        if worker := self.pool.idle_worker(key):
            self.pool.discard(worker)
            self.messages.append(
                "The agent called the policy after its episode had ended. The call was refused, "
                "and its worker was replaced."
            )
        elif not key.startswith(KEY_PREFIX):
            self.messages.append(
                "A call was refused, since its key was not from OPENAI_API_KEY or "
                "ANTHROPIC_API_KEY. Check for a key in the agent's code, or one that a .env file "
                "overrides. To send a model's calls elsewhere, name it in env.forward."
            )
        raise ApiError(
            "This key has no episode under way. An agent must take its key from OPENAI_API_KEY or "
            "ANTHROPIC_API_KEY, and may call the policy only while it runs a task.",
            "invalid_api_key",
            401,
        )


class Harness:
    """Starts an `AgentServer` on first use, and stops it on `close` or when it is collected.

    Args:
        factory: The agent, its check and the reward functions.
        workers: How many episodes run at once, and their limits.
        endpoints: The `endpoints` section, for `env.forward`.
        callback: Gets each message for the user once.
    """

    def __init__(
        self,
        factory: AgentFactory,
        workers: WorkerSettings,
        endpoints: Mapping[str, Endpoint],
        callback: Callback,
    ) -> None:
        self.factory, self.workers, self._endpoints = factory, workers, endpoints
        self._callback, self._said = callback, set[str]()
        self._server: AgentServer | None = None

    @property
    def server(self) -> AgentServer:
        if not self._server:
            forward = relays_by_model(self.factory.settings.forward, self._endpoints)
            self._server = AgentServer(self.factory, self.workers, forward)
            self._stop = weakref.finalize(self, self._server.close)
        return self._server

    def load_agent(self) -> None:
        """Imports the user's code in one worker, and raises a SettingsError if that fails."""

        async def load(pool: AgentPool) -> None:
            pool.release(await pool.acquire())

        self.server.run(load(self.server.pool)).result()

    def report(self) -> None:
        """Passes the server's new messages to the callback."""
        while self.server.messages:
            if (message := self.server.messages.popleft()) not in self._said:
                self._said.add(message)
                self._callback.on_message(message)

    def clone(self) -> Self:
        """Returns a harness with a server and workers of its own."""
        clone = copy.copy(self)
        clone._server = None
        return clone

    def close(self) -> None:
        if self._server:
            self._stop()
            self._server = None
