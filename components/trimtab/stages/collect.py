"""Rolls out training tasks and keeps the episodes that are worth cloning."""

from collections import Counter

from trimtab.datasets.storage import write_episodes
from trimtab.episodes import turns_of
from trimtab.files import write_json
from trimtab.policy.grammar import Grammars
from trimtab.rollout.actor import Actor
from trimtab.rollout.demonstrations import Demonstrations, collect_demonstrations
from trimtab.rollout.local import local_actor
from trimtab.rollout.players import ExpertActor
from trimtab.stages.context import Context
from trimtab.stages.models import load_base, make_rollouts


def run(context: Context) -> None:
    skipped = context.settings.collect.source == "none"
    found = Demonstrations([], Counter()) if skipped else _collect(context)
    write_episodes(context.workspace.demos, found.kept)
    turns = sum(turn.train for turn in turns_of(found.kept))
    counts = {"kept": len(found.kept), "turns": turns, "rejected": dict(found.rejected)}
    write_json(context.workspace.reports / "collect.json", counts)
    rejected = ", ".join(f"{count} {why}" for why, count in found.rejected.most_common())
    context.reporter.message(
        f"Kept {len(found.kept)} episodes of {turns} turns. Rejected: {rejected or 'none'}."
    )


def _collect(context: Context) -> Demonstrations:
    settings, policy, rollouts = (
        context.settings.collect,
        load_base(context),
        make_rollouts(context),
    )
    reply_format = rollouts.prompts.format
    actor: Actor
    if settings.source == "expert":
        actor = ExpertActor(policy.codec, reply_format, rollouts.limits)
    else:
        held = Grammars(policy.codec, reply_format, settings.think_tokens)
        grammars = held if settings.constrained else None
        actor = local_actor(policy, rollouts.limits, settings.temperature, grammars)
    tasks, seed = context.tasks("train"), context.settings.seed
    return collect_demonstrations(rollouts, actor, tasks, settings, seed, context.reporter)
