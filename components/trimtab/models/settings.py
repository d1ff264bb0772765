"""The settings that say which model to train and how to run it."""

from collections.abc import Callable
from os import PathLike, fspath
from typing import Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from trimtab.utils.settings import Section

SCRATCH = "scratch"
Budget = PositiveInt | Literal["auto"]


class Tower(Section):
    grid: PositiveInt = 6
    """Any `tower` section, even `{}`, adds a vision tower with this many patches a side."""
    patch: PositiveInt = 4
    """The pixels along one side of a patch. Every picture is resized to fit."""
    layers: PositiveInt = 1
    """The number of the tower's transformer blocks."""
    width: PositiveInt = 48
    """The tower's hidden size."""
    heads: PositiveInt = 2
    """The number of the tower's attention heads."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("'width' must be a multiple of 'heads'")
        return self


class Architecture(Section):
    layers: PositiveInt = 3
    """The number of transformer blocks."""
    width: PositiveInt = 96
    """The hidden size."""
    heads: PositiveInt = 4
    """The number of attention heads."""
    init_std: PositiveFloat = 0.08
    """The standard deviation of the initial weights."""
    tokens: tuple[str, ...] = ()
    """Strings to make one token each, beside the bytes, the tags and the system message's words."""
    tower: Tower | None = None

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("'width' must be a multiple of twice 'heads'")
        return self


class VisionSettings(Section):
    train_tower: bool = False
    """Train the vision tower and its connector. A `scratch` model's always train, LoRA's never."""
    processor: dict[str, JsonValue] = Field(default_factory=dict)
    """Changes to the image processor's settings, such as `{do_image_splitting: false}`."""


class ModelSettings(Section):
    name: str = Field(min_length=1)
    """A Hugging Face name, a folder, `models:/NAME/VERSION`, or `scratch` for a new small Llama."""
    revision: str | None = None
    """The commit or tag of a Hugging Face model."""
    scratch: Architecture = Architecture()
    vision: VisionSettings = VisionSettings()
    warm_start: str | None = Field(default=None, min_length=1)
    """A folder or `models:/NAME/VERSION` that RL starts from. Only `continual` adds SFT to it."""

    @field_validator("name", "warm_start", mode="before")
    @classmethod
    def _accept_a_path(cls, given: Any) -> Any:
        return fspath(given) if isinstance(given, PathLike) else given

    @property
    def sources(self) -> dict[str, str]:
        """Returns the names of the models that must be loaded, by their settings key."""
        given = {"name": None if self.name == SCRATCH else self.name, "warm_start": self.warm_start}
        return {key: name for key, name in given.items() if name}

    @property
    def trains_tower(self) -> bool:
        """Whether the vision tower is trained. A new model's is random, and so must be."""
        return self.vision.train_tower or self.scratch.tower is not None

    @model_validator(mode="after")
    def _architecture_is_for_scratch(self) -> Self:
        if self.name != SCRATCH and self.scratch != Architecture():
            raise ValueError(f"'scratch' shapes a new model, and has no effect on '{self.name}'")
        if self.name == SCRATCH and self.vision != VisionSettings():
            raise ValueError("'vision' has no effect on a new model. Set 'scratch.tower'")
        return self


class LoraSettings(Section):
    rank: PositiveInt = 16
    """Any `lora` section, even `{}`, trains adapters of this rank in place of the weights."""
    alpha: PositiveInt = 32
    """An adapter's output is scaled by `alpha / rank`."""
    targets: tuple[str, ...] | None = Field(default=None, min_length=1)
    """A list of layers, such as `[q_proj, experts]`. By default, the body's linear layers."""


class ComputeSettings(Section):
    """These settings change results only by rounding, so changing them reruns no stage."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA when there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 on a GPU that has it, and otherwise fp32. The optimizer keeps fp32 weights."""
    zero: Literal[1, 2, 3] = 1
    """The ZeRO stage: 1 shards the optimizer's state, 2 also the gradients, 3 also the weights."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What is offloaded to CPU memory. `all` adds the weights, and needs `zero: 3`."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, in place of keeping its activations."""
    prefix_tree: bool = True
    """Compute each distinct prefix once. False takes the plain padded path."""
    compile: bool = True
    """On a GPU, use FlexAttention, compiled layers and CUDA graphs. False starts sooner."""
    tokens_per_pass: Budget = "auto"
    """Tokens per micro-batch. `auto` is 2,048 on a CPU, and follows a GPU's free memory."""
    cache_tokens: Budget = "auto"
    """Tokens that the local sampler caches. `auto` is 32,768 on a CPU, and follows GPU memory."""
    image_cache_mb: NonNegativeInt = 1024
    """The MiB of CPU memory in which each process caches the features of pictures."""

    @field_validator("tokens_per_pass", "cache_tokens", mode="wrap")
    @classmethod
    def _one_message_for_both_choices(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(given)
        except ValidationError:
            choices = "a positive whole number or 'auto'"
            raise ValueError(f"should be {choices}, not {given!r}") from None

    def zero_stage(self, processes: int) -> int:
        """Returns the ZeRO stage to use, which is 0 for one fp32 process without offload."""
        is_plain = (processes, self.zero, self.offload) == (1, 1, "none")
        return 0 if is_plain and self.precision != "bf16" else self.zero

    @model_validator(mode="after")
    def _only_sharded_weights_are_offloaded(self) -> Self:
        if self.offload == "all" and self.zero != 3:
            raise ValueError("'offload: all' needs 'zero: 3'")
        return self
