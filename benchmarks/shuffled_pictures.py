"""Evaluates the RL model on the test tasks, with its own pictures and with those of other tasks.

Run it in a finished workspace of `tiny-vision`. A policy that plays from its pictures loses.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trimtab.episodes import Message
from trimtab.evaluation.results import evaluate
from trimtab.rollout.source import Actor, ActorRequest, Response
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.utils.hashing import derive_seed
from trimtab.workspace import Workspace


class ShuffledActor(Actor):
    """Shows each episode the prompt of the request before, which differs only in its picture."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._last: tuple[Message, ...] | None = None

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        prompts = [self._last or requests[-1].messages, *(each.messages for each in requests)]
        self._last = prompts.pop()
        pairs = zip(requests, prompts, strict=True)
        return self._actor([replace(request, messages=prompt) for request, prompt in pairs])


def main() -> None:
    workspace = Workspace(Path.cwd())
    context = Context("evaluate", workspace, settings := load_settings(workspace.params))
    with context.build as build:
        policy, seed = build.policy(workspace.model("rl")), derive_seed(settings.seed, "test")
        actor = build.actor(policy, settings.evaluate.temperature)
        for name, each in (("own", actor), ("shuffled", ShuffledActor(actor))):
            found = evaluate(build.episode_source(), each, context.tasks("test"), 1, seed).summary()
            print(name, "pictures: {success:.1%} ({low:.1%} to {high:.1%})".format(**found))


if __name__ == "__main__":
    main()
