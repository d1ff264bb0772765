"""The connection to MLflow: the server at MLFLOW_TRACKING_URI, or else a file in the workspace."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from trimtab.errors import TransientError, TrimtabError, redact_passwords
from trimtab.utils.locks import lock_database_creation

_TRANSIENT = {"INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED"}

logging.getLogger("mlflow").setLevel(logging.ERROR)
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
# Its own seven tries take minutes. The flow and the outbox try again in any case.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")


@dataclass(frozen=True)
class Store:
    client: MlflowClient
    state: Path

    @property
    def is_shared(self) -> bool:
        return bool(os.environ.get("MLFLOW_TRACKING_URI"))

    def __str__(self) -> str:
        """Not the address, which may hold a password."""
        return "MLFLOW_TRACKING_URI" if self.is_shared else str(self.state / "mlflow.db")

    def experiment_id(self, name: str) -> str:
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            # A server keeps artifacts itself. A database alone would put them in ./mlruns.
            is_server = self.client.tracking_uri.startswith(("http", "databricks"))
            location = None if is_server else (self.state / "artifacts").resolve().as_uri()
            return self.client.create_experiment(name, location)
        if experiment.lifecycle_stage != "active":
            raise TrimtabError(
                f"The MLflow experiment '{name}' was deleted. Restore it, or change registry.name."
            )
        return str(experiment.experiment_id)


@contextmanager
def open_store(state: Path) -> Iterator[Store]:
    """Also turns MLflow's errors inside the block into ours."""
    try:
        yield Store(_connect(state), state)
    except MlflowException as error:
        kind = TransientError if error.error_code in _TRANSIENT else TrimtabError
        raise kind(f"MLflow: {redact_passwords(error.message)}") from None


@contextmanager
def unless_missing() -> Iterator[None]:
    """Ends the block quietly if what it asks MLflow for does not exist."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise


def _connect(state: Path) -> MlflowClient:
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return MlflowClient(uri)
    database = (state / "mlflow.db").resolve()
    with lock_database_creation(database):
        client = MlflowClient(f"sqlite:///{database}", f"sqlite:///{database}")
        client.search_experiments(max_results=1)
    return client
