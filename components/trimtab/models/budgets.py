"""Sizes the micro-batches and the KV cache, where their settings say `auto`."""

from dataclasses import dataclass
from typing import Self

from transformers import PretrainedConfig

from trimtab.models.settings import ComputeSettings

_CPU_TOKENS_PER_PASS, _CPU_CACHE_TOKENS = 2048, 32768
_MIN_TOKENS, _MAX_TOKENS_PER_PASS, _MAX_CACHE_TOKENS = 1024, 16384, 1 << 20
_SHARE_OF_FREE_MEMORY = 0.5
"""The rest is for the output layer, for fragmentation and for a reference model."""


@dataclass(frozen=True)
class TokenCosts:
    """Counts the values that a model holds for each token."""

    activations: int
    """Those kept for the backward pass."""
    checkpointed: int
    """The same with activation checkpointing."""
    cached: int
    """Those in the KV cache."""

    @classmethod
    def of(cls, config: PretrainedConfig) -> Self:
        text = config.get_text_config()
        width, activations, cached = text.hidden_size, list[int](), 0
        for index in range(text.num_hidden_layers):
            layer = text.per_layer_config[index]
            heads = getattr(layer, "num_attention_heads", 1)
            head_dim = getattr(layer, "head_dim", None) or width // heads
            key_dim = getattr(layer, "qk_head_dim", None) or head_dim  # Latent attention has these.
            both_dims = key_dim + (getattr(layer, "v_head_dim", None) or head_dim)
            inner = getattr(layer, "intermediate_size", None) or 4 * width
            activations.append(8 * width + 4 * heads * both_dims + 4 * inner)
            cached += both_dims * (getattr(layer, "num_key_value_heads", None) or heads)
        return cls(sum(activations), len(activations) * width + 2 * max(activations), cached)


def tokens_per_pass(compute: ComputeSettings, free: float | None, bytes_per_token: int) -> int:
    """Returns `compute.tokens_per_pass`. `free` is a GPU's free bytes, or None on a CPU."""
    if compute.tokens_per_pass != "auto":
        return compute.tokens_per_pass
    if free is None:
        return _CPU_TOKENS_PER_PASS
    return _fitting(free, bytes_per_token, _MAX_TOKENS_PER_PASS)


def cache_tokens(compute: ComputeSettings, free: float | None, bytes_per_token: int) -> int:
    """Returns `compute.cache_tokens`. `free` is a GPU's free bytes, or None on a CPU."""
    if compute.cache_tokens != "auto":
        return compute.cache_tokens
    return _CPU_CACHE_TOKENS if free is None else _fitting(free, bytes_per_token, _MAX_CACHE_TOKENS)


def _fitting(free: float, bytes_per_token: int, most: int) -> int:
    tokens = int(_SHARE_OF_FREE_MEMORY * free / bytes_per_token) // _MIN_TOKENS * _MIN_TOKENS
    return min(max(tokens, _MIN_TOKENS), most)
