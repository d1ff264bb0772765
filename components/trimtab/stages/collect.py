"""Collects demonstrations for SFT, from rollouts on the training tasks or from logs."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from diskcache import Index

from trimtab.build import Builder
from trimtab.chat.grammar import Grammars
from trimtab.datasets.demonstrations import Demonstrations, collect_demonstrations
from trimtab.datasets.importers import Rejection
from trimtab.datasets.storage import write_episodes
from trimtab.episodes import Episode, turns_of
from trimtab.errors import naming_part
from trimtab.models.policy import Policy
from trimtab.rollout.actors import EndpointActor, ExpertActor, TeacherActor, local_actor
from trimtab.rollout.groups import GroupRollouts
from trimtab.rollout.source import Actor
from trimtab.stages.context import Attempt, Context
from trimtab.stages.continual import choose_logs, read_logs
from trimtab.utils.files import write_json, write_jsonl


def run(context: Context) -> None:
    kept, counts, rejected_logs = list[Episode](), {}, list[dict[str, Any]]()
    collector = _Collector(context)
    for name, part in context.build.parts.items():
        with naming_part(name):
            found, rejections = collector.collect(name, part)
        if not context.settings.tracking.episode_text:
            rejections = [replace(each, details="") for each in rejections]
        kept += found.kept
        rejected_logs += [asdict(each) | ({"part": name} if name else {}) for each in rejections]
        counts[name] = _count(found.kept, found.rejected)
        rejected = ", ".join(f"{count} {why}" for why, count in found.rejected.most_common())
        context.callback.on_message(
            f"{name and f'{name}: '}Kept {len(found.kept)} episodes of {counts[name]['turns']} "
            f"turns. Rejected: {rejected or 'none'}."
            + (" Their lines are in reports/rejected_logs.jsonl." if rejections else "")
        )
    if collector.attempt:
        collector.attempt.finish()
    write_episodes(context.workspace.demos, kept)
    write_jsonl(context.workspace.reports / "rejected_logs.jsonl", rejected_logs)
    total = _count(kept, sum((Counter(each["rejected"]) for each in counts.values()), Counter()))
    by_env = {"by_env": counts} if context.settings.is_mixture else {}
    write_json(context.workspace.reports / "collect.json", total | by_env)


def _count(kept: list[Episode], rejected: Counter[str]) -> dict[str, Any]:
    turns = sum(turn.train for turn in turns_of(kept))
    return {"kept": len(kept), "turns": turns, "rejected": dict(rejected)}


@dataclass(frozen=True)
class _Collector:
    """Collects for one part after another. The model is loaded once, if a part needs it."""

    context: Context

    @cached_property
    def attempt(self) -> Attempt | None:
        # Caching the teacher's answers is not enough to resume: an environment may be random.
        parts = self.context.settings.parts.values()
        return Attempt.begin(self.context) if any(each.cloning.teacher for each in parts) else None

    @cached_property
    def _policy(self) -> Policy:
        return self.context.build.base_policy()

    def collect(self, name: str, part: Builder) -> tuple[Demonstrations, list[Rejection]]:
        context, settings = self.context, part.settings.cloning
        if settings.source == "none":
            return Demonstrations(), []
        if settings.logs:
            return self._collect_logs(name)
        rollouts = part.episode_source()
        actor = self._actor(name, part, rollouts)
        tasks = [task.alone for task in context.tasks("train") if task.part == name]
        attempt = self.attempt if settings.teacher else None
        episode_cache = Index(str(attempt.folder / name)) if attempt else None
        found = collect_demonstrations(
            rollouts, actor, tasks, settings, context.settings.seed, context.callback, episode_cache
        )
        return found.in_part(name), []

    def _collect_logs(self, name: str) -> tuple[Demonstrations, list[Rejection]]:
        context = self.context
        found, rejections = read_logs(context, name)
        if context.settings.is_continual:
            mix, described = choose_logs(context, name, found.kept)
            usable = len(found.kept)
            context.callback.on_message(f"Of {usable:,} usable logs, SFT gets {described}.")
            found = replace(found, kept=mix.items)
        return found, rejections

    def _actor(self, name: str, part: Builder, rollouts: GroupRollouts) -> Actor:
        build, settings, policy = self.context.build, part.settings.collect, self._policy
        if settings.source == "policy" and not settings.constrained:
            return build.actor(policy, settings.temperature).for_part(name)
        reply_format, limits = rollouts.prompts.format, rollouts.limits
        if name:
            tokenizer = policy.chat_tokenizer.for_prompt(part.settings.prompt)
            policy = replace(policy, chat_tokenizer=tokenizer)
        if settings.source == "expert":
            return ExpertActor(policy.chat_tokenizer, reply_format, limits)
        if settings.teacher:
            chat = build.chat(settings.teacher.endpoint, settings.teacher.model)
            options = {"temperature": settings.temperature} | settings.teacher.options
            teacher = EndpointActor(chat, reply_format, options, settings.replies == "react")
            return TeacherActor(teacher, policy.chat_tokenizer, limits)
        # Only the local sampler follows our grammars.
        grammars = Grammars(policy.chat_tokenizer, reply_format, settings.think_tokens)
        return local_actor(policy, limits, settings.temperature, grammars)
