"""What a run has to tell MLflow goes to disk first, so that training never waits for a server."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from trimtab.errors import redact_passwords
from trimtab.tracking.store import Store
from trimtab.utils.files import read_json, remove, write_json

_RETRY_SECONDS = 5
_PATIENCE_SECONDS = 30
_NEVER_ACCEPTED = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST")

Tell = Callable[[str], object]


class Outbox:
    """One run's letters, in order. Its folder exists for as long as the run may be open."""

    def __init__(self, store: Store, run_id: str, tell: Tell) -> None:
        self._client, self._run_id, self._tell = store.client, run_id, tell
        self.folder = store.state / "outbox" / run_id
        self._posted = self._sent = 0
        self._has_mail, self._is_closing = threading.Event(), threading.Event()
        self._flush_thread = threading.Thread(target=self._keep_delivering, daemon=True)

    def open(self) -> None:
        self.deliver()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._flush_thread.start()

    def post(self, letter: dict[str, Any]) -> None:
        self._posted += 1
        write_json(self.folder / f"{self._posted:08d}.json", letter)
        self._has_mail.set()

    def close(self) -> None:
        """Waits for as long as MLflow takes letters. The rest stay for the next run."""
        self._is_closing.set()
        self._has_mail.set()
        sent = -1
        while self._flush_thread.is_alive() and sent < self._sent:
            sent = self._sent
            self._flush_thread.join(_PATIENCE_SECONDS)
        if waiting := self._letters():
            self._tell(
                f"{len(waiting)} records wait for MLflow in {self.folder}. The next "
                "`trimtab run` sends them."
            )
        else:
            remove(self.folder)

    def deliver(self) -> None:
        """A letter that is sent twice is stored once, since it carries its own time."""
        for path in self._letters():
            try:
                self._send(read_json(path))
            except MlflowException as error:
                if error.error_code not in _NEVER_ACCEPTED:
                    raise
                self._tell(f"MLflow refused a record: {error.message}")
            path.unlink()
            self._sent += 1

    def _letters(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.json"))

    def _send(self, letter: dict[str, Any]) -> None:
        client, run_id = self._client, self._run_id
        match letter:
            case {"metrics": values, "time": time, "step": step}:
                metrics = [Metric(key, float(value), time, step) for key, value in values.items()]
                client.log_batch(run_id, metrics=metrics)
            case {"tag": name, "value": value}:
                client.set_tag(run_id, name, value)
            case {"file": name, "text": text}:
                client.log_text(run_id, text, name)
            case {"status": status, "time": time}:
                client.set_terminated(run_id, status, time)

    def _keep_delivering(self) -> None:
        was_down = False
        while True:
            self._has_mail.clear()
            is_last_round = self._is_closing.is_set()
            try:
                self.deliver()
            except Exception as error:  # Each kind of artifact store fails in a way of its own.
                if not was_down:
                    cause = redact_passwords(str(error)).partition("\n")[0][:160]
                    self._tell(f"MLflow takes no records. They are kept, to send later. {cause}")
                was_down = True
            else:
                if was_down:
                    self._tell("MLflow is back, and has all the records.")
                was_down = False
            if is_last_round:
                return
            if was_down:
                self._is_closing.wait(_RETRY_SECONDS)
            else:
                self._has_mail.wait()
