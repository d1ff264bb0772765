"""Who is champion, and who was.

MLflow cannot move an alias only if it still points where it did. But a run's parameter can be
written only once, so each change first claims the next number in a ledger, and of two rivals one
loses. The alias then follows the ledger. A `moving.*` tag on the ledger says that somebody is, or
died while, doing that. Without one, an alias that differs was moved by hand, and is respected.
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

from trimtab.tracking.runs import ended_run
from trimtab.tracking.store import Store, unless_missing
from trimtab.utils.files import FORMAT_VERSION, check_version

CHAMPION = "champion"

VERDICT_TAG = "gate.verdict"

REASONS_TAG = "gate.reasons"

REFUSED = "refused"
_LEDGER_TAG = "trimtab.ledger"
_MOVING = "moving."
_DEAD_AFTER_SECONDS = 900  # Longer than any request to MLflow may take.

LONGEST_REASON = 2000

Kind = Literal["promoted", "forced", "rolled_back", "moved_by_hand"]


class Change(BaseModel):
    format_version: int = FORMAT_VERSION
    kind: Kind
    champion: str | None
    previous: str | None
    reason: str
    time: datetime


def create_model(store: Store, name: str) -> None:
    """Makes the registered model and its ledger in one step, unless it exists."""
    if not store.client.search_registered_models(f"name = '{name}'"):
        ledger = ended_run(store, name, "promotions", {})
        try:
            store.client.create_registered_model(name, {_LEDGER_TAG: ledger})
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise


@dataclass(frozen=True)
class PromotionLog:
    """The ledger as it was at one moment."""

    store: Store
    name: str
    ledger: str
    changes: list[Change]
    movers: dict[str, float]

    @classmethod
    def read(cls, store: Store, name: str) -> Self:
        """Also finishes what a crash left half done."""
        while True:
            found = cls._snapshot(store, name)
            if found.movers:
                with found._moving(time.time()):
                    return found._align()
            alias = store.client.get_registered_model(name).aliases.get(CHAMPION)
            if (alias := alias and str(alias)) == found.champion:
                return found
            found.commit("moved_by_hand", alias, "The alias was moved in MLflow.")

    @property
    def champion(self) -> str | None:
        return self.changes[-1].champion if self.changes else None

    @property
    def predecessors(self) -> list[str]:
        """Those that a rollback can return to, the latest last."""
        line: list[str | None] = []
        for change in self.changes:
            line = [each for each in line if each != change.champion]
            if change.kind == "rolled_back":
                line = [each for each in line if each != change.previous]
            line.append(change.champion)
        return [each for each in line[:-1] if each]

    def take_over_unfinished(self, kind: Kind) -> Change | None:
        """The last change, if it is of this kind and its maker never got to report it."""
        last = self.changes[-1] if self.changes else None
        if last is None or last.kind != kind:
            return None
        tags = [tag for tag, since in self.movers.items() if since == last.time.timestamp()]
        self._forget(tags)
        return last if tags else None

    def commit(self, kind: Kind, champion: str | None, reason: str) -> bool:
        """Says False, and changes nothing, if the ledger has grown since it was read."""
        change = Change(
            kind=kind,
            champion=champion,
            previous=self.champion,
            reason=reason[:LONGEST_REASON],
            time=datetime.now(UTC),
        )
        with self._moving(change.time.timestamp()):
            try:
                number = f"{len(self.changes) + 1:06d}"
                self.store.client.log_param(self.ledger, number, change.model_dump_json())
            except MlflowException:
                if len(self._snapshot(self.store, self.name).changes) == len(self.changes):
                    raise
            return self._align().changes[len(self.changes)] == change

    @classmethod
    def _snapshot(cls, store: Store, name: str) -> Self:
        ledger = store.client.get_registered_model(name).tags.get(_LEDGER_TAG)
        data = None
        with unless_missing():
            run = store.client.get_run(ledger) if ledger else None
            data = run.data if run and run.info.lifecycle_stage == "active" else None
        if not ledger or data is None:  # The model was made, or its ledger deleted, by hand.
            ledger = ended_run(store, name, "promotions", {})
            store.client.set_registered_model_tag(name, _LEDGER_TAG, ledger)
            return cls._snapshot(store, name)
        changes = [Change.model_validate_json(data.params[key]) for key in sorted(data.params)]
        for change in changes:
            check_version(change.format_version, f"The ledger of {name}")
        movers = {key: float(at) for key, at in data.tags.items() if key.startswith(_MOVING)}
        return cls(store, name, ledger, changes, movers)

    @contextmanager
    def _moving(self, now: float) -> Iterator[None]:
        """After an error the tag stays, since the work may be half done."""
        own = _MOVING + uuid4().hex
        self.store.client.set_tag(self.ledger, own, now)
        yield
        dead = [tag for tag, since in self.movers.items() if now - since > _DEAD_AFTER_SECONDS]
        self._forget([*dead, own])

    def _forget(self, tags: list[str]) -> None:
        for tag in tags:
            with unless_missing():
                self.store.client.delete_tag(self.ledger, tag)

    def _align(self) -> Self:
        """Applies the last change, and again if it was overtaken while it did so."""
        applied, now = 0, self._snapshot(self.store, self.name)
        while applied < len(now.changes):
            with unless_missing():
                self._apply(now.changes[-1])
            applied, now = len(now.changes), self._snapshot(self.store, self.name)
        return now

    # Two who write one new tag or alias at once both insert it, and one of them fails.
    @retry(retry=retry_if_exception_type(MlflowException), stop=stop_after_attempt(4), reraise=True)
    def _apply(self, change: Change) -> None:
        client, name = self.store.client, self.name
        if change.champion:
            client.set_registered_model_alias(name, CHAMPION, change.champion)
        if subject := change.previous if change.kind == "rolled_back" else change.champion:
            client.set_model_version_tag(name, subject, REASONS_TAG, change.reason)
            client.set_model_version_tag(name, subject, VERDICT_TAG, change.kind)
