"""The hyperparameters that define a method. A preset is a set of values for them."""

from typing import Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from trimtab.utils.callables import Reference
from trimtab.utils.settings import Section, Share, suggest

Aggregation = Literal[
    "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]
KlEstimator = Literal["k1", "k2", "k3"]
Norm = Literal["mean", "mean_std"]

FLAT_TOLERANCE = 1e-9
OWN = "your own"
NEEDS_CRITIC = ("gae", "bilevel_gae")
NEEDS_TURNS = ("gigpo", "graph", "empg")
BY_EPISODE = ("grpo", *NEEDS_TURNS)
"""The estimators that compare an episode's return with those of its group."""


def _differs_from_default(section: Section, key: str) -> bool:
    return bool(getattr(section, key) != type(section).model_fields[key].default)


class Choice(Section):
    """Selects one of several named variants, and rejects settings that it does not read."""

    name: str
    read_by: ClassVar[dict[str, tuple[str, ...]]] = {}

    @property
    def variant(self) -> str:
        return OWN if ":" in self.name else self.name

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        for key, readers in self.read_by.items():
            if _differs_from_default(self, key) and self.variant not in readers:
                raise ValueError(
                    f"'{key}' has no effect on {self.name}, only on {', '.join(readers)}"
                )
        return self


class OpenChoice(Choice):
    """Selects a built-in variant or the user's own function."""

    options: dict[str, Any] = Field(default={})
    """Any further hyperparameters for your own function."""
    built_in: ClassVar[tuple[str, ...]] = ()

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if ":" not in name and name not in cls.built_in:
            raise ValueError(f"there is no '{name}'. {suggest(name, [*cls.built_in])}")
        return name


class LossSettings(OpenChoice):
    """Configures the policy loss. A custom loss receives this as its second argument."""

    name: Reference = "ppo"
    """The policy loss: `ppo`, `gspo`, `cispo`, `sapo`, or your `file.py:function`."""
    clip_low: Share = 0.2
    """The ratio's lower bound is 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio's upper bound is 1 plus this."""
    clip_by_length: bool = False
    """Divide both of GSPO's clip ranges by the square root of each row's number of tokens."""
    dual_clip: float | None = Field(default=3.0, gt=1)
    """The ratio above which a token with a negative advantage gets no gradient."""
    tau_pos: PositiveFloat = 1.0
    """The temperature of SAPO's sigmoid for positive advantages."""
    tau_neg: PositiveFloat = 1.05
    """The temperature of SAPO's sigmoid for negative advantages."""
    seq_mask_delta: NonNegativeFloat | None = None
    """Drop a row with a negative advantage once its mean log-probability fell by more than this."""
    aggregation: Aggregation = "token-mean"
    """How the per-token terms are reduced to one loss."""

    built_in: ClassVar = ("ppo", "gspo", "cispo", "sapo")
    read_by: ClassVar = {
        "options": (OWN,),
        "clip_low": ("ppo", "gspo", "cispo", OWN),
        "clip_high": ("ppo", "gspo", "cispo", OWN),
        "clip_by_length": ("gspo",),
        "dual_clip": ("ppo",),
        "tau_pos": ("sapo",),
        "tau_neg": ("sapo",),
    }


class AdvantageSettings(OpenChoice):
    """Configures the advantages. A custom estimator receives this as its second argument."""

    name: Reference = "grpo"
    """`grpo`, `gigpo`, `graph`, `empg`, `gae`, `bilevel_gae`, or your `file.py:function`."""
    stats_over: Literal["turn", "episode"] = "turn"
    """Whether a group's baseline counts each turn or each episode once."""
    norm: Norm = "mean_std"
    """Subtract the group's mean, and with `mean_std` divide by its standard deviation."""
    format_penalty: NonNegativeFloat = 0.1
    """The penalty that is subtracted from an invalid turn's reward."""
    gamma: Share = 0.95
    """The discount from turn to turn. In GAE it is from token to token, and is 1."""
    omega: NonNegativeFloat = 1.0
    """The weight of the step advantage, in `gigpo` and `graph`."""
    similarity: Share | None = None
    """Treat states whose keys are at least this similar as one. Null means equal keys."""
    k: NonNegativeFloat = 1.0
    """How much EMPG favours turns of low entropy."""
    k_next: NonNegativeFloat = 1.0
    """How quickly EMPG's future clarity bonus falls with the next turn's entropy."""
    zeta: NonNegativeFloat = 0.05
    """The weight of EMPG's future clarity bonus."""
    lam: Share = 1.0
    """GAE's lambda."""
    turn_gamma: Share = 0.95
    """Bi-level GAE's discount from turn to turn."""
    reward_at: Literal["episode", "turn"] = "episode"
    """Whether GAE puts all rewards on the episode's last token, or each on its turn's last."""
    critic_share: Share = 1.0
    """The critic's share of the baseline. The rest is the running mean score. Try 0.5."""
    baseline_decay: Share = 0.9
    """The share of the running mean score that is kept at each iteration."""
    clip: tuple[float, float] | None = None
    """Bounds on every advantage, such as `[-1, 3]`."""

    built_in: ClassVar = (*BY_EPISODE, *NEEDS_CRITIC)
    read_by: ClassVar = {
        "options": (OWN,),
        **dict.fromkeys(("stats_over", "norm"), (*BY_EPISODE, OWN)),
        "gamma": ("gigpo", "graph", *NEEDS_CRITIC, OWN),
        "omega": ("gigpo", "graph"),
        "similarity": ("gigpo",),
        **dict.fromkeys(("k", "k_next", "zeta"), ("empg",)),
        **dict.fromkeys(("lam", "reward_at", "critic_share", "baseline_decay"), NEEDS_CRITIC),
        "turn_gamma": ("bilevel_gae",),
    }

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.clip and not self.clip[0] < 0 < self.clip[1]:
            raise ValueError("'clip' should run from below 0 to above 0")
        if self.name == "bilevel_gae" and self.reward_at != "turn":
            raise ValueError("bilevel_gae needs 'reward_at: turn'")
        if self.critic_share == 1 and _differs_from_default(self, "baseline_decay"):
            raise ValueError("'baseline_decay' has no effect unless 'critic_share' is below 1")
        return self


class FilterSettings(Choice):
    name: Literal["none", "dynamic", "variance"] = "none"
    """`dynamic` resamples flat groups. `variance` keeps the groups whose scores vary most."""
    tolerance: NonNegativeFloat = FLAT_TOLERANCE
    """A group is flat if its returns lie within this of each other. Raise it for noisy rewards."""
    warmup: NonNegativeInt = 0
    """Iterations before the filter starts."""
    max_rounds: PositiveInt = 3
    """The most rounds of rollouts that one iteration may take."""
    rule: Literal["top_fraction", "top_p_linear", "top_p_softmax", "min_p"] = "top_fraction"
    """The rule that decides how many groups the variance filter keeps."""
    value: NonNegativeFloat = 0.25
    """The fraction or threshold that `rule` uses."""
    drop_zero: bool = False
    """Never keep a group whose scores are all equal."""

    read_by: ClassVar = {
        "warmup": ("dynamic", "variance"),
        "max_rounds": ("dynamic",),
        **dict.fromkeys(("rule", "value", "drop_zero"), ("variance",)),
    }

    @model_validator(mode="after")
    def _some_group_can_pass(self) -> Self:
        if self.rule == "min_p" and self.value > 1:
            raise ValueError("with min_p, a 'value' above 1 keeps no group")
        return self


class KlSettings(Section):
    placement: Literal["loss", "reward"] = "loss"
    """Whether the KL is a term of the loss, or a penalty that is subtracted from the reward."""
    estimator: KlEstimator = "k3"
    """The KL estimator. With `placement: reward`, the default is k1."""
    coef: NonNegativeFloat = 0.01
    """The weight of the KL divergence from the reference model, which is the warm start."""

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if (self.placement, self.estimator) == ("loss", "k1"):
            raise ValueError("in the loss, k1's expected gradient is zero. Use k2 or k3")
        return self


class EntropyFloor(Section):
    nats: PositiveFloat | None = None
    """The floor, which is off unless `entropy_floor` is given. Null is half the first entropy."""
    rate: PositiveFloat = 0.05
    """What each nat below the floor adds to `entropy_coef` in an iteration."""
    max_coef: PositiveFloat = 0.05
    """The most that is added to `entropy_coef`."""


class GrowingClip(Section):
    start: PositiveFloat = 0.25
    """The first bound on the gradient's norm, if `growing_clip` is given."""
    iterations: PositiveInt | None = None
    """The iteration at which the bound reaches `max_grad_norm`. Null is halfway through the run."""


class CorrectionSettings(Section):
    name: Literal["truncate", "mask", "none"] = "truncate"
    """How to bound each token's importance weight, the trainer's probability over the sampler's."""
    bound: float = Field(default=2.0, gt=1)
    """`truncate` caps a weight here. `mask` zeroes one above this, or below its inverse."""

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.name == "none" and self.bound != type(self).model_fields["bound"].default:
            raise ValueError("'bound' has no effect with 'name: none'")
        return self


class ReplaySettings(Section):
    ratio: NonNegativeFloat = 0.0
    """How many earlier successes are trained on again, for each episode sampled. 0 is no replay."""
    max_age: PositiveInt = 64
    """For how many iterations a success may be replayed."""
    max_success: Share = 0.75
    """A group's success is replayed only if at most this share of its episodes succeeded."""
    advantage: PositiveFloat = 4.0
    """The advantage of a replayed turn. It suits advantages with `norm: mean_std`."""
    expert: bool = False
    """If no episode of a group succeeds, let the environment's expert play, and replay that."""


class MethodSettings(Section):
    unit: Literal["turn", "trajectory"] = "turn"
    """What one row of the loss is: a reply, or all the replies of an episode."""
    loss: LossSettings = LossSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    filter: FilterSettings = FilterSettings()
    kl: KlSettings = KlSettings()
    replay: ReplaySettings = ReplaySettings()
    correction: CorrectionSettings = CorrectionSettings()
    entropy_coef: NonNegativeFloat = 0.001
    """The weight of the entropy bonus."""
    entropy_floor: EntropyFloor | None = None
    growing_clip: GrowingClip | None = None

    @property
    def has_critic(self) -> bool:
        return self.advantage.name in NEEDS_CRITIC

    def code(self) -> list[str]:
        """Returns the names of the user's own functions."""
        return [part.name for part in (self.loss, self.advantage) if part.variant == OWN]

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        estimator, is_trajectory = self.advantage.variant, self.unit == "trajectory"
        if self.has_critic and not is_trajectory:
            raise ValueError(f"{estimator} follows a whole episode, so it needs 'unit: trajectory'")
        if is_trajectory and estimator in (*NEEDS_TURNS, OWN):
            raise ValueError(f"{self.advantage.name} works per turn, so it needs 'unit: turn'")
        if is_trajectory and estimator == "grpo" and self.advantage.stats_over != "episode":
            raise ValueError("a trajectory has one score, so it needs 'stats_over: episode'")
        if self.replay.ratio and is_trajectory:
            raise ValueError("replay trains on single turns, so it needs 'unit: turn'")
        if not self.replay.ratio and self.replay != ReplaySettings():
            raise ValueError("replay is off, so its keys have no effect: set 'replay.ratio' too")
        if self.kl.placement == "reward" and self.kl.coef and estimator in ("bilevel_gae", OWN):
            raise ValueError(f"{self.advantage.name} takes no KL in the reward. Set kl.placement")
        return self
