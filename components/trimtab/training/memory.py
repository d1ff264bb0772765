"""Estimates one training process's memory from the model's configuration, without its weights."""

from dataclasses import dataclass
from typing import Self

import torch
from transformers import AutoModelForCausalLM, PretrainedConfig

from trimtab.models.lora import add_adapters
from trimtab.models.prefix_tree import pass_limit
from trimtab.models.settings import ComputeSettings, LoraSettings

_FP32 = 4


@dataclass(frozen=True)
class Shape:
    """Holds the sizes of a model that decide its memory use."""

    parameters: int
    trained: int
    """The number of trainable parameters."""
    layers: int
    width: int
    activations: int
    """The number of values that one layer keeps per token for the backward pass."""
    keys_and_values: int
    """The number of values that one layer keeps per token in the KV cache."""

    @classmethod
    def of(cls, config: PretrainedConfig, lora: LoraSettings | None) -> Self:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
            parameters = model.num_parameters()
            if lora:
                add_adapters(model, lora, 0)
        text = config.get_text_config()
        width, heads = text.hidden_size, text.num_attention_heads
        head = getattr(text, "head_dim", None) or width // heads
        inner = getattr(text, "intermediate_size", None) or 4 * width
        return cls(
            parameters=parameters,
            trained=model.num_parameters(only_trainable=True),
            layers=text.num_hidden_layers,
            width=width,
            activations=8 * width + 8 * heads * head + 4 * inner,
            keys_and_values=2 * head * (getattr(text, "num_key_value_heads", None) or heads),
        )


@dataclass(frozen=True)
class Estimate:
    """Holds the estimated bytes for each use of memory."""

    on_device: dict[str, float]
    offloaded: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.on_device.values())


def estimate(
    shape: Shape,
    compute: ComputeSettings,
    processes: int,
    longest: int,
    trained_models: int = 1,
    frozen_models: int = 0,
    samples_meanwhile: bool = False,
) -> Estimate:
    """Estimates one process's memory at the peak of an update.

    Args:
        shape: The model's sizes.
        compute: The precision, the ZeRO stage, offload and the token budgets.
        processes: The number of processes that ZeRO shards over.
        longest: The most tokens in a prompt and its reply.
        trained_models: 2 with a critic, and otherwise 1.
        frozen_models: The number of frozen copies, such as the reference model.
        samples_meanwhile: Whether the sampler's KV cache is held during the update.
    """
    size, stage = 2 if compute.precision == "bf16" else _FP32, compute.zero_stage(processes)
    trained, tokens = trained_models * shape.trained, pass_limit(compute.tokens_per_pass, longest)
    weights = trained_models * shape.parameters * size / (processes if stage == 3 else 1)
    # Under ZeRO the optimizer has its own fp32 weights, and a flat copy of its gradients.
    optimizer = trained * _FP32 * (4 if stage else 2) / processes
    whole_gradient = _FP32 if size == _FP32 else _FP32 + size  # bf16 ones are summed in fp32.
    kept = shape.layers * shape.activations
    if compute.activation_checkpointing:
        kept = shape.layers * shape.width + 2 * shape.activations
    parts = {
        "weights": weights,
        "gradients": trained * (_FP32 / processes if stage >= 2 else whole_gradient),
        "optimizer": optimizer,
        "frozen copies": frozen_models * shape.parameters * size,
        "activations": tokens * kept * size,
        "sampler's cache": samples_meanwhile * _cache_bytes(shape, compute, size),
    }
    moved = {"optimizer", *(["gradients"] if stage >= 2 else [])}
    moved = {"none": set(), "optimizer": moved, "all": {*moved, "weights"}}[compute.offload]
    return Estimate(
        {name: each for name, each in parts.items() if each and name not in moved},
        {name: parts[name] for name in parts if name in moved},
    )


def _cache_bytes(shape: Shape, compute: ComputeSettings, size: int) -> int:
    return compute.cache_tokens * (shape.layers * shape.keys_and_values + shape.width) * size
