"""Fixes the rotary frequencies of models that would choose them anew in each forward pass.

transformers picks LongRoPE's factors by the longest row of a batch, and vLLM by `max_model_len`.
Both take the short factors up to the original context, so Trimtab trains within that context.
Dynamic NTK scaling changes only beyond `max_position_embeddings`, which no row may exceed.
"""

from typing import Any

import torch
from transformers import PretrainedConfig


def fix_frequencies(model: torch.nn.Module) -> None:
    """Makes every pass use the frequencies of a short sequence, in place.

    A row's log-probs then do not depend on its batch, and no pass reads its length to the host.
    """
    rotary: Any
    for rotary in model.modules():
        if (kinds := getattr(rotary, "rope_type", None)) is None:
            continue
        if isinstance(kinds, dict):  # There is one kind for each type of layer.
            rotary.rope_type = {
                layer: _fixed_kind(rotary, kind, f"{layer}_") for layer, kind in kinds.items()
            }
        else:
            rotary.rope_type = _fixed_kind(rotary, kinds, "")


def short_context(config: PretrainedConfig) -> int | None:
    """Returns the length beyond which LongRoPE switches factors, or None if it never does."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    lengths = [
        each["original_max_position_embeddings"]
        for each in (parameters, *parameters.values())
        if isinstance(each, dict)
        and each.get("rope_type") == "longrope"
        and any(each.get(f"short_{key}") != each.get(f"long_{key}") for key in ("factor", "mscale"))
    ]
    return min(lengths, default=None)


def _fixed_kind(rotary: torch.nn.Module, kind: str, prefix: str) -> str:
    if kind != "longrope" and "dynamic" not in kind:
        return kind
    # An earlier pass over a long row may have replaced the frequencies.
    setattr(rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}original_inv_freq").clone())
    return "default"  # After construction, the kind only decides whether they are updated.
