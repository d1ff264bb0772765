"""Connects to MLflow: to MLFLOW_TRACKING_URI if it is set, or else to the workspace's database."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from trimtab.errors import SettingsError, TransientError, TrimtabError, redact_passwords
from trimtab.tracking.relocation import ARTIFACTS, local_path, repoint_artifacts
from trimtab.utils.locks import lock_database_creation

_TRANSIENT = {"INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED"}

logging.getLogger("mlflow").setLevel(logging.ERROR)
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
# MLflow's default of seven retries takes minutes. The flow and the outbox retry in any case.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")


@dataclass(frozen=True)
class Store:
    """An MLflow client, with the `.trimtab` folder of the workspace that uses it."""

    client: MlflowClient
    state: Path

    @property
    def is_shared(self) -> bool:
        return bool(os.environ.get("MLFLOW_TRACKING_URI"))

    def __str__(self) -> str:
        """Names the store without its address, which may hold a password."""
        return "MLFLOW_TRACKING_URI" if self.is_shared else str(self.state / "mlflow.db")

    def experiment_id(self, name: str) -> str:
        """Returns the id of an experiment, which is created if it does not exist."""
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            # A server stores artifacts itself. With only a database, they would go to ./mlruns.
            is_server = self.client.tracking_uri.startswith(("http", "databricks"))
            location = None if is_server else self._artifacts.as_uri()
            return self.client.create_experiment(name, location)
        if experiment.lifecycle_stage != "active":
            raise TrimtabError(
                f"The MLflow experiment '{name}' was deleted. Restore it, or change registry.name."
            )
        self._refuse_original_folder(name, local_path(experiment.artifact_location))
        return str(experiment.experiment_id)

    @property
    def _artifacts(self) -> Path:
        return (self.state / ARTIFACTS).resolve()

    def _refuse_original_folder(self, name: str, folder: Path | None) -> None:
        """Stops a moved or copied workspace from using its old folder through a shared database.

        Others may use that database, so its addresses cannot be changed.
        """
        if not self.is_shared or folder is None or folder.resolve() == self._artifacts:
            return
        for run_folder in self._artifacts.glob("[!.]*"):
            with unless_missing():
                stored = local_path(self.client.get_run(run_folder.name).info.artifact_uri)
                if stored and stored.is_relative_to(folder):
                    advice = (
                        f"To share that experiment on purpose, delete {self._artifacts}"
                        if folder.exists()
                        else f"To keep the experiment, make that path a link to {self._artifacts}"
                    )
                    raise SettingsError(
                        "This workspace was moved or copied, and the database at "
                        f"MLFLOW_TRACKING_URI keeps the files of '{name}' in {folder}. {advice}. "
                        "To start a separate one, change registry.name."
                    )


@contextmanager
def open_store(state: Path) -> Iterator[Store]:
    """Connects to MLflow, and turns its errors inside the block into Trimtab's.

    Args:
        state: The workspace's `.trimtab` folder.
    """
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
        named = Path(uri.removeprefix("sqlite:///"))
        if named.parts[-2:] == (".trimtab", "mlflow.db") and named.exists():
            _open_embedded(named)
        return MlflowClient(uri)
    return _open_embedded(state / "mlflow.db")


def _open_embedded(path: Path) -> MlflowClient:
    database = path.resolve()
    with lock_database_creation(database):
        client = MlflowClient(f"sqlite:///{database}", f"sqlite:///{database}")
        client.search_experiments(max_results=1)
        repoint_artifacts(path)
    return client
