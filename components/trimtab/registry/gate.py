"""Runs the promotion gate on a registered version, and records its verdict."""

from dataclasses import replace
from datetime import UTC, datetime

from trimtab.evaluation.gate import Check
from trimtab.registry.gate_evaluation import GateEvaluation
from trimtab.registry.lineage import WARM_START_TAG
from trimtab.registry.promotion import Decision, notify, promotion_decision, protect_from_pruning
from trimtab.registry.promotion_log import REFUSED, PromotionLog, tag_verdict
from trimtab.registry.versions import uri_of
from trimtab.stages.context import Context
from trimtab.tracking.runs import sanitize_key
from trimtab.tracking.store import Store
from trimtab.utils.hashing import digest


def run_gate(context: Context, store: Store, version: str, unattended: bool = False) -> Decision:
    """Promotes or refuses a version. If the champion changes meanwhile, it compares again.

    Args:
        context: Gives the settings, and builds the environment and the samplers.
        store: The connection to MLflow.
        version: The number of the version.
        unattended: Whether to refuse a version that was trained from a rolled-back one.
    """
    name = context.settings.registry.name
    if (promotion_log := PromotionLog.read(store, name)).champion != version:
        protect_from_pruning(store, name, version)
    evaluation = GateEvaluation(context, store, version)
    while (champion := promotion_log.champion) != version:
        verdict = evaluation.judge(champion)
        if unattended and (start := _rolled_back_start(promotion_log, version)):
            problem = f"It was trained from {start}, which was rolled back. Promote it by hand."
            verdict = replace(verdict, checks=[Check(False, problem), *verdict.checks])
        setup = {
            "against": champion or "none",
            "metric": context.settings.promotion.metric,
            "tasks_hash": digest([task.id for task in evaluation.tasks]),
        }
        for key, value in (verdict.measured | setup).items():
            store.client.set_model_version_tag(
                name, version, sanitize_key(f"gate.{key}"), str(value)
            )
        reasons = " ".join(verdict.reasons)
        if not verdict.passed:
            tag_verdict(store, name, version, REFUSED, reasons, datetime.now(UTC))
            stays = f"Version {champion} stays champion." if champion else "There is no champion."
            refusal = Decision(False, f"Version {version} is refused. {stays}", verdict.reasons)
            return notify("refusal", name, refusal, version, champion)
        if promotion_log.commit("promoted", version, reasons):
            return notify(
                "promotion",
                name,
                promotion_decision(version, champion, verdict.reasons),
                version,
                champion,
            )
        promotion_log = PromotionLog.read(store, name)
    return Decision(True, f"Version {version} is champion already.")


def _rolled_back_start(promotion_log: PromotionLog, version: str) -> str | None:
    """Returns the version's warm start if it was rolled back, for a fault the gate may miss."""
    name = promotion_log.name
    start = promotion_log.store.client.get_model_version(name, version).tags.get(WARM_START_TAG)
    changes = PromotionLog.read(promotion_log.store, name).changes
    undone = {each.previous for each in changes if each.kind == "rolled_back"}
    undone -= {promotion_log.champion, *promotion_log.predecessors}
    return start if start in {uri_of(name, each) for each in undone if each} else None
