"""Opens MLflow runs so that a restarted stage continues the same run."""

import json
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from trimtab.errors import TrimtabError
from trimtab.tracking.outbox import Log, Outbox
from trimtab.tracking.store import Store, unless_missing
from trimtab.utils.files import read_json, read_text, remove

SETTINGS_FILE = "settings.json"
KEY_TAG = "trimtab.key"
ATTEMPT_TAG = "trimtab.attempt"
_PARENT_TAG = "mlflow.parentRunId"
_LAST_STEP = "step"
_PARAMS_PER_CALL = 100


class Run:
    """An open MLflow run. Metrics, tags and files go through its outbox."""

    def __init__(self, store: Store, run_id: str, outbox: Outbox) -> None:
        self.id = run_id
        self._client, self._outbox = store.client, outbox
        self._last_step = self._client.get_run(run_id).data.metrics.get(_LAST_STEP, -1)

    def log_step(self, step: int, values: Mapping[str, float]) -> None:
        """Logs a step's metrics, unless the run has that step: MLflow would store it twice."""
        if step > self._last_step:
            self.log_metrics({**values, _LAST_STEP: step}, step)
            self._last_step = step

    def log_metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        # They are stored as text, since JSON has no NaN.
        as_text = {sanitize_key(key): str(float(value)) for key, value in values.items()}
        self._outbox.put({"metrics": as_text, "time": _now_ms(), "step": step})

    def describe(self, params: Mapping[str, Any], tags: Mapping[str, str]) -> None:
        """Logs nested settings as dotted parameters, and sets tags. It waits for MLflow."""
        listed = [Param(sanitize_key(name), str(value)) for name, value in flatten(params).items()]
        for start in range(0, len(listed), _PARAMS_PER_CALL):
            self._client.log_batch(self.id, params=listed[start : start + _PARAMS_PER_CALL])
        self._client.log_batch(self.id, tags=[RunTag(*tag) for tag in tags.items()])

    def tag(self, name: str, value: str) -> None:
        self._outbox.put({"tag": name, "value": value})

    def log_text(self, name: str, text: str) -> None:
        self._outbox.put({"file": name, "text": text})

    def log_file(self, path: Path) -> None:
        self.log_text(path.name, read_text(path))


def sanitize_key(name: str) -> str:
    """Replaces characters that MLflow refuses, which users' reward and task names may hold."""
    return re.sub(r"[^\w./ -]|\.(?=\.)|/(?=[/.]|$)", "_", name)[:250]


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested mappings into one with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        is_section = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def running(
    store: Store, experiment: str, name: str, key: str, attempt: str, parent: str | None = None
) -> Iterator[Run]:
    """Creates or reopens the run of an attempt, and ends it with the block.

    Args:
        store: The connection to MLflow.
        experiment: The experiment's name.
        name: The run's name.
        key: The stage's key, by which a model finds the run that trained it.
        attempt: An id that stays the same across restarts.
        parent: The id of a run to nest this one under.
    """
    tags = {ATTEMPT_TAG: attempt, KEY_TAG: key} | ({_PARENT_TAG: parent} if parent else {})
    run_id = _find_run(store, experiment, ATTEMPT_TAG, attempt) or _create_run(
        store, experiment, name, tags
    )
    (outbox := Outbox(store, run_id, _to_stderr)).open()
    status = "FINISHED"
    try:
        store.client.update_run(run_id, status="RUNNING")
        yield Run(store, run_id, outbox)
    except BaseException as error:
        status = "FAILED" if isinstance(error, Exception) else "KILLED"
        raise
    finally:
        with suppress(TrimtabError):  # On a full disk, the next start closes the run.
            outbox.put({"status": status, "time": _now_ms()})
            outbox.close()


def flush_pending_runs(store: Store, log: Log = _to_stderr) -> None:
    """Sends pending records, and closes the runs that a crash left open.

    The caller must hold the workspace's lock, and must not have opened a run yet.
    """
    for folder in sorted(store.state.glob("outbox/[!.]*")):
        Outbox(store, folder.name, log).flush()
        with unless_missing():
            run = store.client.get_run(folder.name).info
            if (run.status, run.lifecycle_stage) == ("RUNNING", "active"):
                store.client.set_terminated(folder.name, "KILLED")
        remove(folder)


def find_producing_run(store: Store, experiment: str, name: str, key: str) -> str:
    """Returns the newest run with this key. One is created for a model from `dvc pull`."""
    return _find_run(store, experiment, KEY_TAG, key) or create_finished_run(
        store, experiment, name, {KEY_TAG: key}
    )


def settings_of_attempt(store: Store, experiment: str, attempt: str) -> Any:
    """Returns the settings that an attempt's run logged, or None if it has no run."""
    if (run_id := _find_run(store, experiment, ATTEMPT_TAG, attempt)) is None:
        return None
    with TemporaryDirectory() as folder:
        path = store.client.download_artifacts(run_id, SETTINGS_FILE, folder)
        return json.loads(read_text(Path(path)))


def create_finished_run(store: Store, experiment: str, name: str, tags: dict[str, str]) -> str:
    """Creates a run that has already ended, and returns its id."""
    run_id = _create_run(store, experiment, name, tags)
    store.client.set_terminated(run_id)
    return run_id


def attach_evaluation(store: Store, run_id: str, reports: Path) -> None:
    """Logs the evaluation's files to a run, and its numbers as `test.*` metrics."""
    for name in ("evaluation.json", "index.html"):
        store.client.log_artifact(run_id, str(reports / name))
    measured = flatten(read_json(reports / "evaluation.json"), "test.").items()
    numbers = [
        (sanitize_key(key), value) for key, value in measured if isinstance(value, int | float)
    ]
    store.client.log_batch(run_id, metrics=[Metric(*each, _now_ms(), 0) for each in numbers])


def _now_ms() -> int:
    return int(time.time() * 1000)


def _find_run(store: Store, experiment: str, tag: str, value: str) -> str | None:
    found = store.client.search_runs(
        [store.experiment_id(experiment)], f"tags.`{tag}` = '{value}'", max_results=1
    )
    return str(found[0].info.run_id) if found else None


def _create_run(store: Store, experiment: str, name: str, tags: dict[str, str]) -> str:
    run = store.client.create_run(store.experiment_id(experiment), tags=tags, run_name=name)
    return str(run.info.run_id)
