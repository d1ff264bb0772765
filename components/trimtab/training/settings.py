"""The settings of SFT and RL."""

import math
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trimtab.algorithms.presets import apply_preset
from trimtab.algorithms.settings import CorrectionSettings, MethodSettings
from trimtab.evaluation.settings import EvaluationSettings
from trimtab.models.settings import LoraSettings
from trimtab.utils.settings import Command, Section, Share

_TARGET_KL = 0.02


class DiagnosticSettings(Section):
    high_entropy: NonNegativeFloat = 0.45
    """The mean entropy above which a row counts as `unsure` in the `kl_share` metrics."""
    kl_reference: bool = True
    """With `kl.coef: 0`, false saves loading and running the reference model for this metric."""
    reasoning_every: NonNegativeInt = 5
    """Iterations between measurements of the reasoning's mutual information. 0 turns them off."""
    reasoning_prompts: int = Field(default=8, ge=2)
    """How many prompts each measurement uses."""
    reasoning_samples: PositiveInt = 64
    """The most reasoning texts that are scored after each of those prompts."""


class GuardSettings(Section):
    action: Literal["off", "warn", "stop", "rollback"] = "rollback"
    """What the guard does about a collapse."""
    min_drop: Share = 0.1
    """The smallest drop in validation success that can count as a collapse."""
    max_rollbacks: PositiveInt = 3
    """The collapse after this many rollbacks stops the run."""
    rate_factor: float = Field(default=0.25, gt=0, le=1)
    """Each rollback multiplies the learning rates by this."""
    solved_success: Share = 0.98
    """The training success at which a run with mostly flat groups has solved its task."""

    @model_validator(mode="before")
    @classmethod
    def _read_false_as_off(cls, given: Any) -> Any:
        """YAML 1.1 tools rewrite `off` as `false`."""
        is_false = isinstance(given, dict) and given.get("action") is False
        return given | {"action": "off"} if is_false else given


class OptimizerSettings(Section):
    engine: Literal["deepspeed", "torch"] = "deepspeed"
    """The library that runs the optimizer."""
    processes: PositiveInt = 1
    """The number of training processes on each machine. With GPUs, each process takes one."""
    lora: LoraSettings | None = None
    learning_rate: PositiveFloat = 1e-5
    """AdamW's learning rate."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""


class SFTSettings(OptimizerSettings):
    epochs: PositiveInt = 2
    """Passes over the demonstrations."""
    batch_rows: PositiveInt = 16
    """Turns per optimizer step."""
    warmup_share: Share = 0.1
    """The share of steps over which the learning rate warms up, before its cosine decay."""


class ValidationSettings(EvaluationSettings):
    every: PositiveInt = 10
    """Iterations between validations. The first and last policy are always validated."""


class CriticSettings(Section):
    learning_rate: PositiveFloat = 1e-5
    """The critic's learning rate."""
    value_clip: PositiveFloat = 0.5
    """The clip range of the value loss, around the values from before the update."""


class RLSettings(OptimizerSettings, MethodSettings):
    algorithm: str = "sampo"
    """The preset that fills in `unit`, `loss`, `advantage`, `filter`, `kl` and a few more."""
    iterations: PositiveInt = 200
    """How many times to roll out and update. Raising it goes on from the finished run."""
    env_steps: PositiveInt | None = None
    """End the run after this many environment actions, counting those of filtered episodes."""
    learning_rate: PositiveFloat | Literal["auto"] = 1e-6  # type: ignore[assignment]
    """AdamW's learning rate. `auto` adjusts it after each iteration, towards `target_kl`."""
    target_kl: PositiveFloat = _TARGET_KL
    """The value of the metric `kl_update` that `learning_rate: auto` aims for."""
    groups: PositiveInt = 16
    """Tasks per iteration."""
    group_size: int = Field(default=8, ge=2)
    """Episodes per task. They are compared with each other, so there must be at least two."""
    minibatch_rows: PositiveInt = 64
    """Rows per optimizer step: turns, or with `unit: trajectory` episodes."""
    online_k: PositiveInt = 1
    """RAGEN's Online-k: collect this many times `groups` at once, and use each row once."""
    passes: PositiveInt = 1
    """Passes over each batch."""
    shuffle: Literal["rows", "groups"] = "rows"
    """`groups` keeps a group's rows together in the mini-batches, where they share a prefix."""
    max_reply_prob: float | None = Field(default=None, gt=0, lt=1)
    """Skip turns whose whole reply already has a higher probability. `sampo_plus` sets 0.9."""
    recompute_logprobs: bool = True
    """False takes the sampler's log-probabilities as the old policy's, and saves a forward pass."""
    max_staleness: NonNegativeInt = 0
    """The most policy versions by which rollouts may lag. Above 0, they run asynchronously."""
    critic: CriticSettings = CriticSettings()
    diagnostics: DiagnosticSettings = DiagnosticSettings()
    guard: GuardSettings = GuardSettings()
    stall_iterations: PositiveInt = 10
    """Iterations over which a run counts as solved or stalled. If every group is flat, it ends."""
    validation: ValidationSettings = ValidationSettings()

    @property
    def needs_old_entropy(self) -> bool:
        """Whether the method reads the policy's entropy before the update."""
        return bool(self.entropy_floor) or self.advantage.name == "empg"

    def is_budget_spent(self, iterations: int, env_steps: int) -> bool:
        return iterations >= self.iterations or env_steps >= (self.env_steps or math.inf)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        given = {} if given is None else given
        if not isinstance(given, dict):
            return given
        return apply_preset(str(given.get("algorithm", "sampo")), given)

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.critic != CriticSettings() and not self.has_critic:
            raise ValueError(f"'critic' has no effect, since {self.advantage.name} has none")
        if self.learning_rate != "auto" and self.target_kl != _TARGET_KL:
            raise ValueError("'target_kl' has no effect without 'learning_rate: auto'")
        if self.max_reply_prob and self.unit != "turn":
            raise ValueError("'max_reply_prob' skips single turns, so it needs 'unit: turn'")
        if self.kl.coef and not self.diagnostics.kl_reference:
            raise ValueError("'diagnostics.kl_reference: false' needs 'kl.coef: 0'")
        if self.needs_old_entropy and not self.recompute_logprobs:
            raise ValueError("empg and 'entropy_floor' need the pass of 'recompute_logprobs'")
        if self.correction != CorrectionSettings() and not self.recompute_logprobs:
            raise ValueError("'correction' has no effect with 'recompute_logprobs: false'")
        if self.growing_clip and self.growing_clip.start >= self.max_grad_norm:
            raise ValueError("'growing_clip.start' should be below 'max_grad_norm'")
        if self.growing_clip and self.env_steps and not self.growing_clip.iterations:
            raise ValueError("with 'env_steps' the length is open: set 'growing_clip.iterations'")
        return self

    @model_validator(mode="after")
    def _replay_can_work(self) -> Self:
        if self.replay.expert and not self.recompute_logprobs:
            raise ValueError("'replay.expert' needs the pass of 'recompute_logprobs'")
        if self.replay.max_success * self.group_size < 1 and not self.replay.expert:
            raise ValueError("'replay.max_success' below 1 / 'group_size' would replay nothing")
        return self


class LaunchSettings(Section):
    sft: Command | None = None
    """A launcher, such as torchrun with its flags, to which the stage adds its own command."""
    rl: Command | None = None
    """The same for RL. In both, `{processes}` is replaced by the stage's `processes`."""


class CheckpointSettings(Section):
    time_share: float = Field(default=0.05, gt=0, le=1)
    """Save as often as this share of the time allows. 1 saves after every step or iteration."""
    keep_last: bool = True
    """Keep the newest finished RL run's last checkpoint, for when `rl.iterations` is raised."""
