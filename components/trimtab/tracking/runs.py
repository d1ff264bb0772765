"""MLflow runs that a restarted stage takes up again."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from trimtab.tracking.store import Store

KEY_TAG = "trimtab.key"
ATTEMPT_TAG = "trimtab.attempt"
_PARENT_TAG = "mlflow.parentRunId"
_LAST_STEP = "step"
_PARAMS_PER_CALL = 100


class Run:
    def __init__(self, store: Store, run_id: str) -> None:
        self.id = run_id
        self._client = store.client
        self._last_step = self._client.get_run(run_id).data.metrics.get(_LAST_STEP, -1)

    def log_step(self, step: int, values: Mapping[str, float]) -> None:
        """Skips a step that the run already has: MLflow would store it twice."""
        if step > self._last_step:
            self.log_metrics({**values, _LAST_STEP: step}, step)
            self._last_step = step

    def log_metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(_legal(key), float(value), now, step) for key, value in values.items()]
        self._client.log_batch(self.id, metrics=metrics)

    def describe(self, params: Mapping[str, Any], tags: Mapping[str, str]) -> None:
        listed = [Param(_legal(name), str(value)) for name, value in flatten(params).items()]
        for start in range(0, len(listed), _PARAMS_PER_CALL):
            self._client.log_batch(self.id, params=listed[start : start + _PARAMS_PER_CALL])
        self._client.log_batch(self.id, tags=[RunTag(*tag) for tag in tags.items()])

    def tag(self, name: str, value: str) -> None:
        self._client.set_tag(self.id, name, value)

    def log_text(self, name: str, text: str) -> None:
        self._client.log_text(self.id, text, name)

    def log_file(self, path: Path) -> None:
        self._client.log_artifact(self.id, str(path))


def _legal(name: str) -> str:
    """Users name rewards and task types freely, and MLflow takes few symbols."""
    return re.sub(r"[^\w./ -]|\.(?=\.)|/(?=[/.]|$)", "_", name)[:250]


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        is_section = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


@contextmanager
def running(
    store: Store, experiment: str, name: str, key: str, attempt: str, parent: str | None = None
) -> Iterator[Run]:
    """The run of this attempt, new or reopened, which ends as the block does."""
    tags = {ATTEMPT_TAG: attempt, KEY_TAG: key} | ({_PARENT_TAG: parent} if parent else {})
    run = Run(
        store,
        _find(store, experiment, ATTEMPT_TAG, attempt) or _make(store, experiment, name, tags),
    )
    store.client.update_run(run.id, status="RUNNING")
    try:
        yield run
    except BaseException as error:
        with suppress(MlflowException):  # The first error is the one to report.
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            store.client.set_terminated(run.id, status)
        raise
    store.client.set_terminated(run.id)


def run_that_made(store: Store, experiment: str, name: str, key: str) -> Run:
    """The newest run with this key. A model that `dvc pull` brought may have none, and gets one."""
    run_id = _find(store, experiment, KEY_TAG, key)
    if run_id is None:
        run_id = _make(store, experiment, name, {KEY_TAG: key})
        store.client.set_terminated(run_id)
    return Run(store, run_id)


def _find(store: Store, experiment: str, tag: str, value: str) -> str | None:
    found = store.client.search_runs(
        [store.experiment_id(experiment)], f"tags.`{tag}` = '{value}'", max_results=1
    )
    return str(found[0].info.run_id) if found else None


def _make(store: Store, experiment: str, name: str, tags: dict[str, str]) -> str:
    run = store.client.create_run(store.experiment_id(experiment), tags=tags, run_name=name)
    return str(run.info.run_id)
