"""Says who the champion is and what the last verdict was, without changing the registry."""

from datetime import datetime

from mlflow.entities.model_registry import ModelVersion

from trimtab.registry.promotion_log import CHAMPION, REASONS_TAG, TIME_TAG, VERDICT_TAG
from trimtab.registry.versions import NEWEST_ALIAS, uri_of
from trimtab.tracking.store import Store


def registry_overview(store: Store, name: str) -> dict[str, str]:
    """Returns a text under each heading, or nothing if the model `name` is not registered."""
    if not (models := store.client.search_registered_models(f"name = '{name}'")):
        return {}
    aliases = {alias: str(number) for alias, number in models[0].aliases.items()}
    versions = store.client.search_model_versions(f"name = '{name}'")
    judged = {str(each.version): each for each in versions if VERDICT_TAG in each.tags}
    champion, newest = aliases.get(CHAMPION), aliases.get(NEWEST_ALIAS)
    found = {"Champion": uri_of(name, champion) if champion else "There is none yet."}
    if newest and newest not in judged and newest != champion:
        found["Challenger"] = f"Version {newest} has not been judged yet."
    if judged:
        # The first release did not record the time of a verdict.
        last = max(judged.values(), key=lambda one: (one.tags.get(TIME_TAG, ""), int(one.version)))
        found["Last verdict"] = _describe_verdict(last)
    return found


def _describe_verdict(version: ModelVersion) -> str:
    verdict, time = version.tags[VERDICT_TAG].replace("_", " "), version.tags.get(TIME_TAG)
    when = f" on {datetime.fromisoformat(time):%Y-%m-%d at %H:%M} UTC" if time else ""
    reasons = version.tags.get(REASONS_TAG, "")
    return f"Version {version.version} was {verdict}{when}. {reasons}".rstrip()
