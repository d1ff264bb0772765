"""Activation checkpointing for a model in eval mode.

transformers' own works only in training mode, which would also turn dropout on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trimtab.errors import SettingsError


def enable_activation_checkpointing(model: PreTrainedModel) -> None:
    """Makes each transformer layer recompute its activations in the backward pass."""
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    if not layers:
        raise SettingsError("compute.activation_checkpointing: this model does not support it.")
    # The reentrant kind would cut the gradient of keys and values that later layers reuse.
    is_reentrant = not getattr(model.config.get_text_config(), "num_kv_shared_layers", 0)
    for layer in layers:
        layer.forward = partial(_checkpointed_forward, layer.forward, is_reentrant)


def _checkpointed_forward(
    forward: Callable[..., Any], is_reentrant: bool, hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(hidden, *args, **kwargs)
    # The reentrant kind needs an input with a gradient, which frozen embeddings do not give.
    return checkpoint(
        partial(forward, **kwargs), hidden.requires_grad_(), *args, use_reentrant=is_reentrant
    )
