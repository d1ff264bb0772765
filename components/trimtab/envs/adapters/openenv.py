"""Plays an OpenEnv server, over its WebSocket protocol: one session for each episode."""

import json
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

from trimtab.envs.adapters.seeded import SeededEnvironment, SeededSettings
from trimtab.envs.contract import Observation, Step
from trimtab.episodes import Task
from trimtab.errors import EpisodeError, SettingsError
from trimtab.utils.settings import find_endpoint

_FULL, _BAD_ACTION = "CAPACITY_REACHED", "VALIDATION_ERROR"
_SECONDS_FOR_A_PLACE = 5


class OpenEnvSettings(SeededSettings):
    action_field: str | None = None
    """The field of the server's action that takes the text. Null has the model write JSON."""
    observation_field: str | None = None
    """The field of its observation to show. Null shows them all, as JSON."""


class OpenEnvAdapter(SeededEnvironment):
    Settings = OpenEnvSettings
    settings: OpenEnvSettings

    def __init__(self, settings: OpenEnvSettings) -> None:
        super().__init__(settings)
        self._opened = ExitStack()

    def prepare(self) -> None:
        try:
            with closing(self):
                self._connect()
        except OSError as error:
            raise SettingsError(
                f"No OpenEnv server answers at endpoints.openenv: {error}"
            ) from error

    def reset(self, task: Task, seed: int) -> Observation:
        own_seed, fields = self._start(task)
        deadline = time.monotonic() + _SECONDS_FOR_A_PLACE
        while True:  # The server frees a place a moment after its last episode has gone.
            self._connect()
            answer = self._send("reset", {"seed": own_seed, **fields})
            if answer.get("code") != _FULL:
                return self._observe(answer)
            if time.monotonic() > deadline:
                raise SettingsError(
                    f"The OpenEnv server holds {answer.get('max_sessions')} sessions at most. "
                    "Lower workers.episodes to that, or raise its max_concurrent_envs."
                )
            time.sleep(0.1)

    def step(self, action: str) -> Step:
        field, fields = self.settings.action_field, None
        with suppress(ValueError, RecursionError):
            fields = {field: action} if field else json.loads(action)
        if not isinstance(fields, dict):
            return Step(Observation("The action should be a JSON object."))
        answer = self._send("step", fields)
        if answer.get("code") == _BAD_ACTION:
            problems = (f"{each['loc']}: {each['msg']}" for each in answer.get("errors", ()))
            return Step(Observation(f"That is no action. {'; '.join(problems)}"))
        seen, reward = self._observe(answer), float(answer.get("reward") or 0)
        reported = (answer.get("metadata") or {}) | answer["observation"]
        return Step(seen, reward, bool(answer.get("done")), self._has_won(reward, reported))

    def close(self) -> None:
        self._opened.close()

    def _connect(self) -> None:
        from websockets.sync.client import connect

        from trimtab.utils.http import Client

        self.close()
        endpoint = find_endpoint(self.endpoints, "openenv")
        self._timeout = endpoint.timeout
        connection = connect(
            f"ws{endpoint.url.removeprefix('http')}/ws",
            additional_headers=Client("openenv", endpoint).headers,
            max_size=None,
        )
        self._socket = self._opened.enter_context(connection)

    def _send(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        from websockets import ConnectionClosed

        with suppress(ConnectionClosed):  # A server that is full says so and hangs up at once.
            self._socket.send(json.dumps({"type": kind, "data": data}))
        return dict(json.loads(self._socket.recv(self._timeout))["data"])

    def _observe(self, answer: dict[str, Any]) -> Observation:
        if "observation" not in answer:
            raise EpisodeError(f"the OpenEnv server failed: {answer.get('message')}")
        fields = {key: value for key, value in answer["observation"].items() if key != "metadata"}
        field = self.settings.observation_field
        if field and field not in fields:
            raise SettingsError(f"env.observation_field should be one of: {', '.join(fields)}.")
        shown = fields[field] if field else fields
        return Observation(
            shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
        )
