"""Which model to train, how it is prompted and how it is run."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from trimtab.section import Section

SCRATCH = "scratch"


class Architecture(Section):
    layers: PositiveInt = 3
    """Transformer blocks."""
    width: PositiveInt = 96
    """The hidden size."""
    heads: PositiveInt = 4
    """Attention heads."""
    init_std: PositiveFloat = 0.08
    """The deviation of the initial weights."""
    tokens: tuple[str, ...] = ()
    """Strings to make one token each, beside the bytes, the tags and the system message's words."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("'width' must be a multiple of twice 'heads'")
        return self


class ModelSettings(Section):
    name: str = Field(min_length=1)
    """A Hugging Face name, a folder, `models:/NAME/VERSION`, or `scratch` for a new small Llama."""
    revision: str | None = None
    """The commit or tag of a Hugging Face model."""
    scratch: Architecture = Architecture()

    @model_validator(mode="after")
    def _architecture_is_for_scratch(self) -> Self:
        if self.name != SCRATCH and self.scratch != Architecture():
            raise ValueError(f"'scratch' shapes a new model, and has no effect on '{self.name}'")
        return self


class PromptSettings(Section):
    format: Literal["tags"] = "tags"
    """How a reply carries its action."""
    thinking: bool = True
    """Ask for a `<think>` block before the action."""
    history: NonNegativeInt | Literal["all"] = 2
    """How many earlier observations and actions to show. `all` is one growing chat."""
    system: str | None = None
    """Replaces the system message, which otherwise gives the rules and the reply format."""


class ComputeSettings(Section):
    """Changes results by rounding at most, so it reruns nothing."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA when there is one."""
    prefix_tree: bool = True
    """Compute each distinct prefix once. False takes the plain padded path."""
    tokens_per_pass: PositiveInt = 2048
    """The size of a micro-batch. Lower it if memory runs out."""
    cache_tokens: PositiveInt = 32768
    """About how many tokens' keys and values the sampler may hold."""
