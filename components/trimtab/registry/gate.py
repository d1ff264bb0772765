"""Puts a version before the gate: it and the champion play the same fresh tasks."""

from dataclasses import replace
from functools import cache, partial

from trimtab.datasets.storage import read_table
from trimtab.datasets.tasks import extra_held_out_tasks
from trimtab.envs.contract import temporary_env
from trimtab.episodes import Task
from trimtab.evaluation.gate import Check, Scorecard, check_promotion
from trimtab.registry.lineage import WARM_START_TAG
from trimtab.registry.promotion import Decision, notify, promotion_decision, spare_from_pruning
from trimtab.registry.promotion_log import (
    LONGEST_REASON,
    REASONS_TAG,
    REFUSED,
    VERDICT_TAG,
    PromotionLog,
)
from trimtab.registry.versions import download, uri_of
from trimtab.stages.context import Context
from trimtab.tracking.runs import legal
from trimtab.tracking.store import Store
from trimtab.utils.hashing import digest


def run_gate(context: Context, store: Store, version: str, unattended: bool = False) -> Decision:
    """Judges a version. If the champion changes meanwhile, it is judged against the new one."""
    name = context.settings.registry.name
    if (promotion_log := PromotionLog.read(store, name)).champion != version:
        spare_from_pruning(store, name, version)
    draw = cache(partial(_draw_tasks, context, int(version)))
    play = cache(lambda number: _play(context, store, draw(), number))
    while (champion := promotion_log.champion) != version:
        verdict = check_promotion(
            play(version), play(champion) if champion else None, context.settings.promotion
        )
        if unattended and (start := _rolled_back_start(promotion_log, version)):
            tainted = f"It was trained from {start}, which was rolled back. Promote it by hand."
            verdict = replace(verdict, checks=[Check(False, tainted), *verdict.checks])
        drawn = {"against": champion or "none", "tasks_hash": digest([task.id for task in draw()])}
        for key, value in (verdict.measured | drawn).items():
            store.client.set_model_version_tag(name, version, legal(f"gate.{key}"), str(value))
        reasons = " ".join(verdict.reasons)
        if not verdict.passed:
            store.client.set_model_version_tag(name, version, REASONS_TAG, reasons[:LONGEST_REASON])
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
    """The gate may well be blind to whatever made somebody roll that model back."""
    name = promotion_log.name
    start = promotion_log.store.client.get_model_version(name, version).tags.get(WARM_START_TAG)
    changes = PromotionLog.read(promotion_log.store, name).changes
    undone = {each.previous for each in changes if each.kind == "rolled_back"}
    undone -= {promotion_log.champion, *promotion_log.predecessors}
    return start if start in {uri_of(name, each) for each in undone if each} else None


def _draw_tasks(context: Context, version: int) -> list[Task]:
    settings, demos = context.settings, context.workspace.demos
    count = settings.promotion.tasks or settings.tasks.test
    with temporary_env(context.build.make_env) as env:
        tasks = extra_held_out_tasks(env, settings.tasks, "test", version - 1, count)
    # Validation keeps only the listed test tasks out of imported demonstrations.
    cloned = set(read_table(demos)["task_id"].to_pylist()) if demos.exists() else set()
    return [task for task in tasks if task.id not in cloned]


def _play(context: Context, store: Store, tasks: list[Task], version: str) -> Scorecard:
    folder = download(store, uri_of(context.settings.registry.name, version))
    # Servers that a user runs hold one architecture, which may not be this version's.
    is_own = context.settings.sampler.starts_servers
    settings = context.settings if is_own else context.settings.with_local_sampler()
    with replace(context.build, settings=settings) as build:
        return Scorecard.of(build.evaluate(build.policy(folder), tasks, f"version {version}"))
