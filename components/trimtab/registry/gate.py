"""Runs the promotion gate, which evaluates a version and the champion on the same new tasks."""

from dataclasses import replace
from functools import cache, partial

from trimtab.datasets.storage import read_table
from trimtab.datasets.tasks import extra_held_out_tasks
from trimtab.envs.contract import temporary_env
from trimtab.episodes import Task
from trimtab.evaluation.gate import Check, Scorecard, check_promotion
from trimtab.registry.lineage import WARM_START_TAG
from trimtab.registry.promotion import Decision, notify, promotion_decision, protect_from_pruning
from trimtab.registry.promotion_log import (
    MAX_REASON_LENGTH,
    REASONS_TAG,
    REFUSED,
    VERDICT_TAG,
    PromotionLog,
)
from trimtab.registry.versions import download, uri_of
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
    tasks = cache(partial(_gate_tasks, context, int(version)))
    evaluate = cache(lambda number: _evaluate(context, store, tasks(), number))
    while (champion := promotion_log.champion) != version:
        verdict = check_promotion(
            evaluate(version), evaluate(champion) if champion else None, context.settings.promotion
        )
        if unattended and (start := _rolled_back_start(promotion_log, version)):
            problem = f"It was trained from {start}, which was rolled back. Promote it by hand."
            verdict = replace(verdict, checks=[Check(False, problem), *verdict.checks])
        setup = {"against": champion or "none", "tasks_hash": digest([task.id for task in tasks()])}
        for key, value in (verdict.measured | setup).items():
            store.client.set_model_version_tag(
                name, version, sanitize_key(f"gate.{key}"), str(value)
            )
        reasons = " ".join(verdict.reasons)
        if not verdict.passed:
            store.client.set_model_version_tag(
                name, version, REASONS_TAG, reasons[:MAX_REASON_LENGTH]
            )
            store.client.set_model_version_tag(name, version, VERDICT_TAG, REFUSED)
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


def _gate_tasks(context: Context, version: int) -> list[Task]:
    settings, demos = context.settings, context.workspace.demos
    count = settings.promotion.tasks or settings.tasks.test
    with temporary_env(context.build.make_env) as env:
        tasks = extra_held_out_tasks(env, settings.tasks, "test", version - 1, count)
    # Validation keeps only the listed test tasks out of imported demonstrations.
    cloned = set(read_table(demos)["task_id"].to_pylist()) if demos.exists() else set()
    return [task for task in tasks if task.id not in cloned]


def _evaluate(context: Context, store: Store, tasks: list[Task], version: str) -> Scorecard:
    folder = download(store, uri_of(context.settings.registry.name, version))
    # Servers that a user runs hold one architecture, which may not be this version's.
    starts_servers = context.settings.sampler.starts_servers
    settings = context.settings if starts_servers else context.settings.with_local_sampler()
    with replace(context.build, settings=settings) as build:
        return Scorecard.of(build.evaluate(build.policy(folder), tasks, f"version {version}"))
