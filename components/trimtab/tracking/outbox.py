"""Queues a run's MLflow writes on disk, so that training never waits for a server."""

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
_CLOSE_TIMEOUT_SECONDS = 30
_PERMANENT_ERRORS = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST")

Log = Callable[[str], object]


class Outbox:
    """The queue of one run's pending MLflow writes. Its folder exists while the run may be open."""

    def __init__(self, store: Store, run_id: str, log: Log) -> None:
        self._client, self._run_id, self._log = store.client, run_id, log
        self.folder = store.state / "outbox" / run_id
        self._queued = self._sent = 0
        self._has_records, self._is_closing = threading.Event(), threading.Event()
        self._flush_thread = threading.Thread(target=self._flush_until_closed, daemon=True)

    def open(self) -> None:
        """Sends what an earlier process left, and starts sending in the background."""
        self.flush()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._flush_thread.start()

    def put(self, record: dict[str, Any]) -> None:
        """Appends a record to the queue."""
        self._queued += 1
        write_json(self.folder / f"{self._queued:08d}.json", record)
        self._has_records.set()

    def close(self) -> None:
        """Waits while MLflow accepts records. Any others stay on disk for the next run."""
        self._is_closing.set()
        self._has_records.set()
        sent = -1
        while self._flush_thread.is_alive() and sent < self._sent:
            sent = self._sent
            self._flush_thread.join(_CLOSE_TIMEOUT_SECONDS)
        if waiting := self._pending():
            self._log(
                f"{len(waiting)} records wait for MLflow in {self.folder}. The next "
                "`trimtab run` sends them."
            )
        else:
            remove(self.folder)

    def flush(self) -> None:
        """Sends the pending records in order. One that is sent twice is stored once."""
        for path in self._pending():
            try:
                self._send(read_json(path))
            except MlflowException as error:
                if error.error_code not in _PERMANENT_ERRORS:
                    raise
                self._log(f"MLflow refused a record: {error.message}")
            path.unlink()
            self._sent += 1

    def _pending(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.json"))

    def _send(self, record: dict[str, Any]) -> None:
        client, run_id = self._client, self._run_id
        match record:
            case {"metrics": values, "time": time, "step": step}:
                metrics = [Metric(key, float(value), time, step) for key, value in values.items()]
                client.log_batch(run_id, metrics=metrics)
            case {"tag": name, "value": value}:
                client.set_tag(run_id, name, value)
            case {"file": name, "text": text}:
                client.log_text(run_id, text, name)
            case {"status": status, "time": time}:
                client.set_terminated(run_id, status, time)

    def _flush_until_closed(self) -> None:
        was_down = False
        while True:
            self._has_records.clear()
            is_last_round = self._is_closing.is_set()
            try:
                self.flush()
            except Exception as error:  # Each kind of artifact store raises its own errors.
                if not was_down:
                    cause = redact_passwords(str(error)).partition("\n")[0][:160]
                    self._log(f"MLflow takes no records. They are kept, to send later. {cause}")
                was_down = True
            else:
                if was_down:
                    self._log("MLflow is back, and has all the records.")
                was_down = False
            if is_last_round:
                return
            if was_down:
                self._is_closing.wait(_RETRY_SECONDS)
            else:
                self._has_records.wait()
