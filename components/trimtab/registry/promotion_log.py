"""Records every change of champion, and keeps MLflow's alias in step with that log.

MLflow has no compare-and-swap for aliases, but a run's parameter can be written only once. Each
change therefore first writes the next numbered parameter of one run, and of two concurrent writers
only one succeeds. The alias is then set from the log. While that happens the run has a `moving.*`
tag, which stays after a crash. If the alias differs and there is no such tag, a user moved it by
hand, and that is logged as a change.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, Self
from uuid import uuid4

from mlflow.exceptions import MlflowException
from pydantic import BaseModel
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from trimtab.tracking.runs import create_finished_run
from trimtab.tracking.store import Store, unless_missing
from trimtab.utils.files import FORMAT_VERSION, check_version

CHAMPION = "champion"
VERDICT_TAG = "gate.verdict"
REASONS_TAG = "gate.reasons"
TIME_TAG = "gate.time"
REFUSED = "refused"
_LOG_RUN_TAG = "trimtab.ledger"
_WRITER_TAG_PREFIX = "moving."
_WRITER_TIMEOUT_SECONDS = 900  # Longer than any request to MLflow may take.

MAX_REASON_LENGTH = 2000

Kind = Literal["promoted", "forced", "rolled_back", "moved_by_hand"]


class Change(BaseModel):
    """One entry of the promotion log."""

    format_version: int = FORMAT_VERSION
    kind: Kind
    champion: str | None
    previous: str | None
    reason: str
    time: datetime


def create_model(store: Store, name: str) -> None:
    """Creates the registered model together with its promotion log, unless it exists."""
    if not store.client.search_registered_models(f"name = '{name}'"):
        run_id = create_finished_run(store, name, "promotions", {})
        try:
            store.client.create_registered_model(name, {_LOG_RUN_TAG: run_id})
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise


def tag_verdict(
    store: Store, name: str, version: str, verdict: str, reasons: str, at: datetime
) -> None:
    """Tags a version. The verdict comes last, since it marks the version as judged."""
    tags = {
        REASONS_TAG: reasons[:MAX_REASON_LENGTH],
        TIME_TAG: at.isoformat(timespec="microseconds"),
        VERDICT_TAG: verdict,
    }
    for key, value in tags.items():
        store.client.set_model_version_tag(name, version, key, value)


@dataclass(frozen=True)
class PromotionLog:
    """A snapshot of a registered model's promotion log."""

    store: Store
    name: str
    run_id: str
    changes: list[Change]
    writers: dict[str, float]
    """The tag of each change in progress, with the time at which it began."""

    @classmethod
    def read(cls, store: Store, name: str) -> Self:
        """Reads the log of the model `name`, and finishes a change that a crash interrupted."""
        while True:
            found = cls._snapshot(store, name)
            if found.writers:
                with found._writing(time.time()):
                    return found._sync_alias()
            alias = store.client.get_registered_model(name).aliases.get(CHAMPION)
            if (alias := alias and str(alias)) == found.champion:
                return found
            found.commit("moved_by_hand", alias, "The alias was moved in MLflow.")

    @property
    def champion(self) -> str | None:
        return self.changes[-1].champion if self.changes else None

    @property
    def predecessors(self) -> list[str]:
        """Returns the earlier champions that a rollback can return to, the latest last."""
        history: list[str | None] = []
        for change in self.changes:
            history = [each for each in history if each != change.champion]
            if change.kind == "rolled_back":
                history = [each for each in history if each != change.previous]
            history.append(change.champion)
        return [each for each in history[:-1] if each]

    def take_over_unfinished(self, kind: Kind) -> Change | None:
        """Returns the last change if it is of this kind and its process died halfway."""
        last = self.changes[-1] if self.changes else None
        if last is None or last.kind != kind:
            return None
        tags = [tag for tag, since in self.writers.items() if since == last.time.timestamp()]
        self._delete_tags(tags)
        return last if tags else None

    def commit(self, kind: Kind, champion: str | None, reason: str) -> bool:
        """Appends a change. Returns False and changes nothing if the log grew since it was read."""
        change = Change(
            kind=kind,
            champion=champion,
            previous=self.champion,
            reason=reason[:MAX_REASON_LENGTH],
            time=datetime.now(UTC),
        )
        with self._writing(change.time.timestamp()):
            try:
                number = f"{len(self.changes) + 1:06d}"
                self.store.client.log_param(self.run_id, number, change.model_dump_json())
            except MlflowException:
                if len(self._snapshot(self.store, self.name).changes) == len(self.changes):
                    raise
            return self._sync_alias().changes[len(self.changes)] == change

    @classmethod
    def _snapshot(cls, store: Store, name: str) -> Self:
        run_id = store.client.get_registered_model(name).tags.get(_LOG_RUN_TAG)
        data = None
        with unless_missing():
            run = store.client.get_run(run_id) if run_id else None
            data = run.data if run and run.info.lifecycle_stage == "active" else None
        if not run_id or data is None:  # The model was made, or its log deleted, by hand.
            run_id = create_finished_run(store, name, "promotions", {})
            store.client.set_registered_model_tag(name, _LOG_RUN_TAG, run_id)
            return cls._snapshot(store, name)
        changes = [Change.model_validate_json(data.params[key]) for key in sorted(data.params)]
        for change in changes:
            check_version(change.format_version, f"The promotion log of {name}")
        writers = {
            key: float(at) for key, at in data.tags.items() if key.startswith(_WRITER_TAG_PREFIX)
        }
        return cls(store, name, run_id, changes, writers)

    @contextmanager
    def _writing(self, now: float) -> Iterator[None]:
        """Tags a change as in progress. After an error the tag stays, as it may be half done."""
        own = _WRITER_TAG_PREFIX + uuid4().hex
        self.store.client.set_tag(self.run_id, own, now)
        yield
        expired = [
            tag for tag, since in self.writers.items() if now - since > _WRITER_TIMEOUT_SECONDS
        ]
        self._delete_tags([*expired, own])

    def _delete_tags(self, tags: list[str]) -> None:
        for tag in tags:
            with unless_missing():
                self.store.client.delete_tag(self.run_id, tag)

    def _sync_alias(self) -> Self:
        """Applies the last change, and repeats that if another was appended meanwhile."""
        applied, now = 0, self._snapshot(self.store, self.name)
        while applied < len(now.changes):
            with unless_missing():
                self._apply(now.changes[-1])
            applied, now = len(now.changes), self._snapshot(self.store, self.name)
        return now

    # If two processes create the same tag or alias at once, one of them fails.
    @retry(retry=retry_if_exception_type(MlflowException), stop=stop_after_attempt(4), reraise=True)
    def _apply(self, change: Change) -> None:
        client, name = self.store.client, self.name
        if change.champion:
            client.set_registered_model_alias(name, CHAMPION, change.champion)
        if subject := change.previous if change.kind == "rolled_back" else change.champion:
            tag_verdict(self.store, name, subject, change.kind, change.reason, change.time)
