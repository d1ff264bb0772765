"""Collects demonstrations for SFT, from rollouts on the training tasks or from logs."""

from dataclasses import asdict, replace

from diskcache import Index

from trimtab.chat.grammar import Grammars
from trimtab.datasets.demonstrations import Demonstrations, collect_demonstrations
from trimtab.datasets.importers import Rejection
from trimtab.datasets.storage import write_episodes
from trimtab.episodes import turns_of
from trimtab.models.policy import Policy
from trimtab.rollout.actors import EndpointActor, ExpertActor, TeacherActor, local_actor
from trimtab.rollout.groups import GroupRollouts
from trimtab.rollout.source import Actor
from trimtab.stages.context import Attempt, Context
from trimtab.stages.continual import choose_logs, read_logs
from trimtab.utils.files import write_json, write_jsonl


def run(context: Context) -> None:
    found, rejections = _collect(context)
    if not context.settings.tracking.episode_text:
        rejections = [replace(each, details="") for each in rejections]
    write_episodes(context.workspace.demos, found.kept)
    write_jsonl(context.workspace.reports / "rejected_logs.jsonl", map(asdict, rejections))
    turns = sum(turn.train for turn in turns_of(found.kept))
    counts = {"kept": len(found.kept), "turns": turns, "rejected": dict(found.rejected)}
    write_json(context.workspace.reports / "collect.json", counts)
    rejected = ", ".join(f"{count} {why}" for why, count in found.rejected.most_common())
    context.callback.on_message(
        f"Kept {len(found.kept)} episodes of {turns} turns. Rejected: {rejected or 'none'}."
        + (" Their lines are in reports/rejected_logs.jsonl." if rejections else "")
    )


def _collect(context: Context) -> tuple[Demonstrations, list[Rejection]]:
    settings = context.settings.cloning
    if settings.source == "none":
        return Demonstrations(), []
    if settings.logs:
        return _collect_logs(context)
    policy, rollouts = context.build.base_policy(), context.build.episode_source()
    actor, tasks = _actor(context, policy, rollouts), context.tasks("train")
    # Caching the teacher's answers is not enough to resume: an environment may be random.
    attempt = Attempt.begin(context) if settings.teacher else None
    episode_cache = Index(str(attempt.folder)) if attempt else None
    found = collect_demonstrations(
        rollouts, actor, tasks, settings, context.settings.seed, context.callback, episode_cache
    )
    if attempt:
        attempt.finish()
    return found, []


def _collect_logs(context: Context) -> tuple[Demonstrations, list[Rejection]]:
    found, rejections = read_logs(context)
    if context.settings.is_continual:
        mix, described = choose_logs(context, found.kept)
        context.callback.on_message(f"Of {len(found.kept):,} usable logs, SFT gets {described}.")
        found = replace(found, kept=mix.items)
    return found, rejections


def _actor(context: Context, policy: Policy, rollouts: GroupRollouts) -> Actor:
    settings, reply_format = context.settings.collect, rollouts.prompts.format
    if settings.source == "expert":
        return ExpertActor(policy.chat_tokenizer, reply_format, rollouts.limits)
    if settings.teacher:
        chat = context.build.chat(settings.teacher.endpoint, settings.teacher.model)
        options = {"temperature": settings.temperature} | settings.teacher.options
        teacher = EndpointActor(chat, reply_format, options, settings.replies == "react")
        return TeacherActor(teacher, policy.chat_tokenizer, rollouts.limits)
    if not settings.constrained:
        return context.build.actor(policy, settings.temperature)
    # Only the local sampler follows our grammars.
    grammars = Grammars(policy.chat_tokenizer, reply_format, settings.think_tokens)
    return local_actor(policy, rollouts.limits, settings.temperature, grammars)
