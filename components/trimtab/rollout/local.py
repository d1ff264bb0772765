"""Sampling in the trainer's own process."""

from trimtab.errors import SettingsError
from trimtab.policy.grammar import Grammars
from trimtab.policy.model import Policy
from trimtab.rollout.plain_sampler import PlainSampler
from trimtab.rollout.players import ModelActor
from trimtab.rollout.sampler import Sampler
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.tree_sampler import TreeSampler


def local_sampler(policy: Policy) -> Sampler:
    sampler = TreeSampler(policy) if policy.scorer.use_tree else PlainSampler(policy)
    sampler.is_exact = policy.compute.precision == "fp32"
    return sampler


def local_actor(
    policy: Policy, limits: RolloutSettings, temperature: float, grammars: Grammars | None = None
) -> ModelActor:
    check_context(policy, limits)
    return ModelActor(policy.codec, local_sampler(policy), limits, temperature, grammars)


def check_context(policy: Policy, limits: RolloutSettings) -> None:
    if (context := policy.context_length) and limits.longest > context:
        raise SettingsError(
            f"rollout.max_prompt_tokens and max_reply_tokens add up to {limits.longest}, "
            f"but the model takes {context} tokens at most."
        )
