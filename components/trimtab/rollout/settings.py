"""The limits of an episode, and how demonstrations are collected."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from trimtab.section import Section, Share


class RolloutSettings(Section):
    max_turns: PositiveInt = 15
    """An episode is cut after this many turns."""
    max_prompt_tokens: PositiveInt = 1024
    """A longer prompt ends the episode. Prompts are never cut."""
    max_reply_tokens: PositiveInt = 512
    """A reply is cut after this many tokens."""
    temperature: PositiveFloat = 1.0
    """For training rollouts and their log-probabilities."""
    max_error_share: Share = 0.1
    """Stop if the environment raises in more than this share of a batch of episodes."""


class CollectSettings(Section):
    source: Literal["policy", "expert", "none"] = "policy"
    """Who plays. With `none` nothing is cloned, and RL starts from `model.name` as it is."""
    tasks: PositiveInt = 256
    """How many training tasks to play."""
    attempts: PositiveInt = 4
    """Episodes per task."""
    temperature: PositiveFloat = 1.0
    """The policy's sampling temperature."""
    constrained: bool = False
    """Hold the policy to the reply format and the admissible actions."""
    think_tokens: NonNegativeInt = 32
    """How long a constrained policy may reason."""
    require_success: bool = True
    """Keep only episodes that succeeded."""
    min_score: float | None = None
    """Keep only episodes that scored at least this."""
    min_valid_share: Share = 0.5
    """Keep only episodes with at least this share of valid turns. Only those turns are cloned."""
