"""Sets up the episode loop from the settings, with its rewards and its endpoints."""

from diskcache import Cache

from trimtab.endpoints.chat import Chat
from trimtab.endpoints.client import Client
from trimtab.endpoints.settings import find_endpoint
from trimtab.policy.settings import PromptSettings
from trimtab.rewards.judge import Judge
from trimtab.rollout.loop import Rollouts
from trimtab.rollout.settings import RolloutSettings
from trimtab.stages.context import Context

_KEPT_BYTES = 8 << 30


def make_rollouts(
    context: Context, prompt: PromptSettings | None = None, limits: RolloutSettings | None = None
) -> Rollouts:
    settings = context.settings
    judges = [
        Judge(name, judge, reward.per == "turn", make_chat(context, judge.endpoint, judge.model))
        for name, reward in settings.rewards.items()
        if (judge := reward.judge)
    ]
    prompt, limits = prompt or settings.prompt, limits or settings.rollout
    return Rollouts(
        context.make_env, prompt, limits, settings.workers, settings.rewards, judges, context.ranks
    )


def make_chat(context: Context, endpoint: str, model: str) -> Chat:
    """A stage has one client for an endpoint, so that its cap counts every call."""
    if endpoint not in context.clients:
        address = find_endpoint(context.settings.endpoints, endpoint)
        context.clients[endpoint] = Client(endpoint, address)
    answers = Cache(context.workspace.state / "answers", size_limit=_KEPT_BYTES)
    return Chat(context.clients[endpoint], model, answers)
