"""Gathers the episodes that are worth cloning: by playing training tasks, or from logs."""

from dataclasses import asdict, replace

from diskcache import Index

from trimtab.datasets.importing import Rejection
from trimtab.datasets.logged_demos import LogCollector
from trimtab.datasets.storage import write_episodes
from trimtab.episodes import turns_of
from trimtab.files import write_json, write_jsonl
from trimtab.policy.grammar import Grammars
from trimtab.policy.model import Policy
from trimtab.rollout.actor import Actor
from trimtab.rollout.demonstrations import Demonstrations, collect_demonstrations
from trimtab.rollout.hosted import HostedActor
from trimtab.rollout.local import local_actor
from trimtab.rollout.loop import Rollouts
from trimtab.rollout.players import ExpertActor
from trimtab.rollout.teacher import TeacherActor
from trimtab.stages.attempts import Attempt
from trimtab.stages.context import Context
from trimtab.stages.models import load_base
from trimtab.stages.playing import make_chat, make_rollouts
from trimtab.stages.sampling import Sampling


def run(context: Context) -> None:
    with Sampling(context) as sampling:
        found, rejections = _gather(context, sampling)
    if not context.settings.tracking.episode_text:
        rejections = [replace(each, details="") for each in rejections]
    write_episodes(context.workspace.demos, found.kept)
    write_jsonl(context.workspace.reports / "rejected_logs.jsonl", map(asdict, rejections))
    turns = sum(turn.train for turn in turns_of(found.kept))
    counts = {"kept": len(found.kept), "turns": turns, "rejected": dict(found.rejected)}
    write_json(context.workspace.reports / "collect.json", counts)
    rejected = ", ".join(f"{count} {why}" for why, count in found.rejected.most_common())
    context.reporter.message(
        f"Kept {len(found.kept)} episodes of {turns} turns. Rejected: {rejected or 'none'}."
        + (" Their lines are in reports/rejected_logs.jsonl." if rejections else "")
    )


def _gather(context: Context, sampling: Sampling) -> tuple[Demonstrations, list[Rejection]]:
    settings = context.settings.cloning
    if settings.source == "none":
        return Demonstrations(), []
    policy, rollouts = load_base(context), make_rollouts(context)
    if settings.logs:
        collector = LogCollector(settings, rollouts.limits, rollouts.prompts, policy.codec)
        return collector.collect(settings.logs.expanduser())
    actor, tasks = _actor(context, policy, rollouts, sampling), context.tasks("train")
    # Kept answers are not enough: an environment may go another way when it is played again.
    attempt = Attempt.begin(context) if settings.teacher else None
    journal = Index(str(attempt.folder)) if attempt else None
    found = collect_demonstrations(
        rollouts, actor, tasks, settings, context.settings.seed, context.reporter, journal
    )
    if attempt:
        attempt.finish()
    return found, []


def _actor(context: Context, policy: Policy, rollouts: Rollouts, sampling: Sampling) -> Actor:
    settings, reply_format = context.settings.collect, rollouts.prompts.format
    if settings.source == "expert":
        return ExpertActor(policy.codec, reply_format, rollouts.limits)
    if settings.teacher:
        chat = make_chat(context, settings.teacher.endpoint, settings.teacher.model)
        options = {"temperature": settings.temperature} | settings.teacher.options
        teacher = HostedActor(chat, reply_format, options, settings.replies == "react")
        return TeacherActor(teacher, policy.codec, rollouts.limits)
    if not settings.constrained:
        return sampling.actor(policy, settings.temperature)
    # Only the local sampler follows our grammars.
    grammars = Grammars(policy.codec, reply_format, settings.think_tokens)
    return local_actor(policy, rollouts.limits, settings.temperature, grammars)
