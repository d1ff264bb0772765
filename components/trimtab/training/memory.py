"""Estimates one training process's memory from the model's configuration, without its weights."""

from dataclasses import dataclass
from typing import Self

import torch
from transformers import PretrainedConfig

from trimtab.models.budgets import TokenCosts, cache_tokens, tokens_per_pass
from trimtab.models.kernels.chunked_logprobs import LOGITS_PER_SLICE
from trimtab.models.loading import auto_class
from trimtab.models.lora import add_adapters
from trimtab.models.prefix_tree import pass_limit
from trimtab.models.processor import VISION_TYPES
from trimtab.models.settings import ComputeSettings, LoraSettings
from trimtab.models.vision import freeze_tower

_FP32 = 4
_BYTES_PER_LOGIT = 3 * _FP32
"""One slice of the output layer exists at a time, with its probabilities and its gradient."""


@dataclass(frozen=True)
class Shape:
    """Holds the sizes of a model that decide its memory use."""

    parameters: int
    trained: int
    """The number of trainable parameters."""
    vocab_size: int
    token_costs: TokenCosts

    @classmethod
    def of(
        cls, config: PretrainedConfig, lora: LoraSettings | None, train_tower: bool = False
    ) -> Self:
        with torch.device("meta"):
            model = auto_class(config).from_config(config)
            parameters = model.num_parameters()
            if config.model_type in VISION_TYPES and not train_tower:
                freeze_tower(model)
            if lora:
                add_adapters(model, lora, 0)
        trained, vocab_size = model.num_parameters(True), config.get_text_config().vocab_size
        return cls(parameters, trained, vocab_size, TokenCosts.of(config))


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
    gpu_bytes: float | None = None,
) -> Estimate:
    """Estimates one process's memory at the peak of an update.

    Args:
        shape: The model's sizes.
        compute: The precision, which is not `auto`, the ZeRO stage, offload and the budgets.
        processes: The number of processes that ZeRO shards over.
        longest: The most tokens in a prompt and its reply.
        trained_models: 2 with a critic, and otherwise 1.
        frozen_models: The number of frozen copies, such as the reference model.
        samples_meanwhile: Whether the sampler's KV cache is held during the update.
        gpu_bytes: The memory of a GPU, to which `auto` budgets are fitted, or None on a CPU.
    """
    size, stage = 2 if compute.precision == "bf16" else _FP32, compute.zero_stage(processes)
    trained, costs = trained_models * shape.trained, shape.token_costs
    weights = trained_models * shape.parameters * size / (processes if stage == 3 else 1)
    # Under ZeRO the optimizer has its own fp32 weights, and a flat copy of its gradients.
    optimizer = trained * _FP32 * (4 if stage else 2) / processes
    whole_gradient = _FP32 if size == _FP32 else _FP32 + size  # bf16 ones are summed in fp32.
    parts = {
        "weights": weights,
        "gradients": trained * (_FP32 / processes if stage >= 2 else whole_gradient),
        "optimizer": optimizer,
        "frozen copies": frozen_models * shape.parameters * size,
    }
    moved = {"optimizer", *(["gradients"] if stage >= 2 else [])}
    moved = {"none": set(), "optimizer": moved, "all": {*moved, "weights"}}[compute.offload]
    fixed = sum(each for name, each in parts.items() if name not in moved)
    free = None if gpu_bytes is None else gpu_bytes - fixed
    kept = size * (costs.checkpointed if compute.activation_checkpointing else costs.activations)
    tokens = pass_limit(tokens_per_pass(compute, free, kept), longest)
    logits = min(tokens * shape.vocab_size, LOGITS_PER_SLICE["cuda" if gpu_bytes else "cpu"])
    parts["activations"] = tokens * kept + logits * _BYTES_PER_LOGIT
    if samples_meanwhile:
        cached = size * costs.cached
        left = None if free is None else free - parts["activations"]
        parts["sampler's cache"] = cache_tokens(compute, left, cached) * cached
    return Estimate(
        {name: each for name, each in parts.items() if each and name not in moved},
        {name: parts[name] for name in parts if name in moved},
    )
