"""The dials that make a method. A preset is nothing but a set of values for them."""

from typing import ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trimtab.section import Section, Share

Aggregation = Literal[
    "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]
KlEstimator = Literal["k1", "k2", "k3"]
Norm = Literal["mean", "mean_std"]


class Choice(Section):
    """One of several named variants. Turning a dial that the variant does not read is an error."""

    name: str
    read_by: ClassVar[dict[str, tuple[str, ...]]] = {}

    @model_validator(mode="after")
    def _refuse_idle_dials(self) -> Self:
        for dial, readers in self.read_by.items():
            turned = getattr(self, dial) != type(self).model_fields[dial].default
            if turned and self.name not in readers:
                raise ValueError(
                    f"'{dial}' has no effect on {self.name}, only on {', '.join(readers)}"
                )
        return self


class LossSettings(Choice):
    name: Literal["ppo", "gspo", "cispo", "sapo"] = "ppo"
    """How the importance ratio is bounded."""
    clip_low: Share = 0.2
    """The ratio's lower bound is 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio's upper bound is 1 plus this."""
    dual_clip: float | None = Field(default=3.0, gt=1)
    """The ratio above which a token with a negative advantage gets no gradient."""
    tau_pos: PositiveFloat = 1.0
    """The sharpness of SAPO's gate for positive advantages."""
    tau_neg: PositiveFloat = 1.05
    """The same for negative ones."""
    seq_mask_delta: NonNegativeFloat | None = None
    """Drop a row with a negative advantage once its mean log-probability fell by more than this."""
    aggregation: Aggregation = "token-mean"
    """How per-token terms become one number."""

    read_by: ClassVar = {
        "clip_low": ("ppo", "gspo", "cispo"),
        "clip_high": ("ppo", "gspo", "cispo"),
        "dual_clip": ("ppo",),
        "tau_pos": ("sapo",),
        "tau_neg": ("sapo",),
    }


class AdvantageSettings(Choice):
    name: Literal["grpo", "gigpo"] = "grpo"
    """How credit is assigned."""
    stats_over: Literal["turn", "episode"] = "turn"
    """Whether a group's baseline counts each turn or each episode once."""
    norm: Norm = "mean_std"
    """Subtract the mean, and with `mean_std` divide by the deviation."""
    format_penalty: NonNegativeFloat = 0.1
    """What an invalid turn costs."""
    gamma: Share = 0.95
    """The discount in GiGPO's step return."""
    omega: NonNegativeFloat = 1.0
    """The weight of GiGPO's step advantage."""
    similarity: Share | None = None
    """Treat states whose keys are at least this similar as one. Null means equal keys."""

    read_by: ClassVar = {"gamma": ("gigpo",), "omega": ("gigpo",), "similarity": ("gigpo",)}


class FilterSettings(Choice):
    name: Literal["none", "dynamic"] = "none"
    """`dynamic` replaces groups whose returns are all equal."""
    max_rounds: PositiveInt = 3
    """The most rounds of rollouts that one iteration may take."""
    warmup: NonNegativeInt = 0
    """Iterations before the filter starts."""

    read_by: ClassVar = {"max_rounds": ("dynamic",), "warmup": ("dynamic",)}


class KlSettings(Section):
    estimator: Literal["k2", "k3"] = "k3"
    """k1 is not offered: in a loss its expected gradient is zero."""
    coef: NonNegativeFloat = 0.01
    """The weight of the KL divergence from the warm start."""


class MethodSettings(Section):
    loss: LossSettings = LossSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    filter: FilterSettings = FilterSettings()
    kl: KlSettings = KlSettings()
    entropy_coef: NonNegativeFloat = 0.001
    """The weight of the entropy bonus."""
