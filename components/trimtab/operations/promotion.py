"""Moves `champion` without the gate: by force, or back."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.errors import TrimtabError
from trimtab.tracking.registry import require_files, require_model
from trimtab.tracking.store import Store, unless_missing
from trimtab.tracking.succession import REFUSED, VERDICT_TAG, Succession
from trimtab.tracking.webhook import Topic, announce


@dataclass(frozen=True)
class Decision:
    promoted: bool
    text: str
    reasons: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n".join([self.text, *(f"- {reason}" for reason in self.reasons)])


def force(store: Store, name: str, version: str, reason: str) -> Decision:
    if (succession := Succession.read(store, name)).champion == version:
        return Decision(True, f"Version {version} is champion already.")
    spare_from_pruning(store, name, version)
    require_files(store, store.client.get_model_version(name, version))
    if not succession.commit("forced", version, reason):
        raise _overtaken(store, name)
    decision = crowned(version, succession.champion, [f"Forced: {reason}"])
    return told("promotion", name, decision, version, succession.champion)


def roll_back(store: Store, name: str, reason: str) -> Decision:
    require_model(store, name)
    succession = Succession.read(store, name)
    if (done := succession.take_over_unfinished("rolled_back")) and done.champion:
        decision = crowned(done.champion, done.previous, ["This finished an interrupted rollback."])
        return told("rollback", name, decision, done.champion, done.previous)
    earlier = (each for each in reversed(succession.predecessors) if _exists(store, name, each))
    if (version := next(earlier, None)) is None:
        now = f"Version {succession.champion} stays" if succession.champion else "Nor is there one"
        raise TrimtabError(f"There is no earlier champion of {name} to go back to. {now}.")
    require_files(store, store.client.get_model_version(name, version))
    if not succession.commit("rolled_back", version, reason):
        raise _overtaken(store, name)
    decision = crowned(version, succession.champion, [reason])
    return told("rollback", name, decision, version, succession.champion)


def spare_from_pruning(store: Store, name: str, version: str) -> None:
    if store.client.get_model_version(name, version).tags.get(VERDICT_TAG) == REFUSED:
        store.client.delete_model_version_tag(name, version, VERDICT_TAG)


def _exists(store: Store, name: str, version: str) -> bool:
    with unless_missing():
        return bool(store.client.get_model_version(name, version))
    return False


def _overtaken(store: Store, name: str) -> TrimtabError:
    champion = Succession.read(store, name).champion
    return TrimtabError(f"Nothing was done: version {champion} became champion a moment ago.")


def crowned(version: str, previous: str | None, reasons: Sequence[str]) -> Decision:
    place = f"champion, in place of version {previous}" if previous else "the first champion"
    return Decision(True, f"Version {version} is {place}.", reasons)


def told(topic: Topic, name: str, decision: Decision, version: str, was: str | None) -> Decision:
    announce(topic, name, str(decision), version=version, previous_champion=was)
    return decision
