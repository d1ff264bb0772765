"""Adapts an OpenEnv server through its WebSocket protocol, with one session per episode."""

import json
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

from trimtab.envs.adapters.seeded import SeededEnvironment, SeededSettings
from trimtab.envs.contract import Observation, Step
from trimtab.episodes import Task
from trimtab.errors import EpisodeError, SettingsError
from trimtab.utils.hashing import digest
from trimtab.utils.settings import find_endpoint

_FULL, _BAD_ACTION = "CAPACITY_REACHED", "VALIDATION_ERROR"
_SESSION_WAIT_SECONDS = 5


class OpenEnvSettings(SeededSettings):
    action_field: str | None = None
    """The field of the server's action that receives the text. With null, the model writes JSON."""
    observation_field: str | None = None
    """The field of the server's observation to show. With null, all fields are shown as JSON."""


class OpenEnvAdapter(SeededEnvironment):
    Settings = OpenEnvSettings
    settings: OpenEnvSettings

    def __init__(self, settings: OpenEnvSettings) -> None:
        super().__init__(settings)
        self._exit_stack = ExitStack()

    def prepare(self) -> None:
        try:
            with closing(self):
                self._connect()
        except OSError as error:
            raise SettingsError(
                f"No OpenEnv server answers at endpoints.openenv: {error}"
            ) from error

    def reset(self, task: Task, seed: int) -> Observation:
        task_seed, fields = self._begin_episode(task)
        deadline = time.monotonic() + _SESSION_WAIT_SECONDS
        while True:  # The server frees a session only a moment after its client disconnects.
            self._connect()
            response = self._send("reset", {"seed": task_seed, **fields})
            if response.get("code") != _FULL:
                return self._observe(response)
            if time.monotonic() > deadline:
                raise SettingsError(
                    f"The OpenEnv server holds {response.get('max_sessions')} sessions at most. "
                    "Lower workers.episodes to that, or raise its max_concurrent_envs."
                )
            time.sleep(0.1)

    def step(self, action: str) -> Step:
        field, fields = self.settings.action_field, None
        with suppress(ValueError, RecursionError):
            fields = {field: action} if field else json.loads(action)
        if not isinstance(fields, dict):
            return Step(Observation("The action should be a JSON object."))
        response = self._send("step", fields)
        if response.get("code") == _BAD_ACTION:
            problems = (f"{each['loc']}: {each['msg']}" for each in response.get("errors", ()))
            return Step(Observation(f"That is no action. {'; '.join(problems)}"))
        observation, reward = self._observe(response), float(response.get("reward") or 0)
        info = (response.get("metadata") or {}) | response["observation"]
        return Step(
            observation, reward, response.get("done", False), self._update_success(reward, info)
        )

    def close(self) -> None:
        self._exit_stack.close()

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
        self._socket = self._exit_stack.enter_context(connection)

    def _send(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        from websockets import ConnectionClosed

        with suppress(ConnectionClosed):  # A full server sends its error and closes at once.
            self._socket.send(json.dumps({"type": kind, "data": data}))
        return dict(json.loads(self._socket.recv(self._timeout))["data"])

    def _observe(self, response: dict[str, Any]) -> Observation:
        if "observation" not in response:
            raise EpisodeError(f"the OpenEnv server failed: {response.get('message')}")
        fields = {key: value for key, value in response["observation"].items() if key != "metadata"}
        field = self.settings.observation_field
        if field and field not in fields:
            raise SettingsError(f"env.observation_field should be one of: {', '.join(fields)}.")
        # The fields that are not shown may tell states apart too.
        info = (response.get("metadata") or {}) | response["observation"]
        self._state = info.get("state_key", digest(fields))
        shown = fields[field] if field else fields
        return Observation(
            shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
        )
