"""Changes the champion without the gate, by a forced promotion or a rollback."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.errors import TrimtabError
from trimtab.registry.promotion_log import REFUSED, VERDICT_TAG, PromotionLog
from trimtab.registry.versions import require_files, require_model
from trimtab.tracking.store import Store, unless_missing
from trimtab.tracking.webhook import Topic, announce


@dataclass(frozen=True)
class Decision:
    """The outcome of a promotion, a refusal or a rollback, with its reasons."""

    promoted: bool
    text: str
    reasons: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n".join([self.text, *(f"- {reason}" for reason in self.reasons)])


def force(store: Store, name: str, version: str, reason: str) -> Decision:
    """Makes a version of the model `name` the champion, without evaluating it."""
    if (promotion_log := PromotionLog.read(store, name)).champion == version:
        return Decision(True, f"Version {version} is champion already.")
    protect_from_pruning(store, name, version)
    require_files(store, store.client.get_model_version(name, version))
    if not promotion_log.commit("forced", version, reason):
        raise _conflict_error(store, name)
    decision = promotion_decision(version, promotion_log.champion, [f"Forced: {reason}"])
    return notify("promotion", name, decision, version, promotion_log.champion)


def roll_back(store: Store, name: str, reason: str) -> Decision:
    """Makes the previous champion of the model `name` the champion again."""
    require_model(store, name)
    promotion_log = PromotionLog.read(store, name)
    if (done := promotion_log.take_over_unfinished("rolled_back")) and done.champion:
        decision = promotion_decision(
            done.champion, done.previous, ["This finished an interrupted rollback."]
        )
        return notify("rollback", name, decision, done.champion, done.previous)
    earlier = (each for each in reversed(promotion_log.predecessors) if _exists(store, name, each))
    if (version := next(earlier, None)) is None:
        now = (
            f"Version {promotion_log.champion} stays"
            if promotion_log.champion
            else "Nor is there one"
        )
        raise TrimtabError(f"There is no earlier champion of {name} to go back to. {now}.")
    require_files(store, store.client.get_model_version(name, version))
    if not promotion_log.commit("rolled_back", version, reason):
        raise _conflict_error(store, name)
    decision = promotion_decision(version, promotion_log.champion, [reason])
    return notify("rollback", name, decision, version, promotion_log.champion)


def protect_from_pruning(store: Store, name: str, version: str) -> None:
    """Removes a version's refusal, so that it is not pruned while it is being promoted."""
    if store.client.get_model_version(name, version).tags.get(VERDICT_TAG) == REFUSED:
        store.client.delete_model_version_tag(name, version, VERDICT_TAG)


def _exists(store: Store, name: str, version: str) -> bool:
    with unless_missing():
        return bool(store.client.get_model_version(name, version))
    return False


def _conflict_error(store: Store, name: str) -> TrimtabError:
    champion = PromotionLog.read(store, name).champion
    return TrimtabError(f"Nothing was done: version {champion} became champion a moment ago.")


def promotion_decision(version: str, previous: str | None, reasons: Sequence[str]) -> Decision:
    """Describes a change of champion."""
    place = f"champion, in place of version {previous}" if previous else "the first champion"
    return Decision(True, f"Version {version} is {place}.", reasons)


def notify(
    topic: Topic, name: str, decision: Decision, version: str, previous: str | None
) -> Decision:
    """Posts a decision to the webhook, and returns it."""
    announce(topic, name, str(decision), version=version, previous_champion=previous)
    return decision
