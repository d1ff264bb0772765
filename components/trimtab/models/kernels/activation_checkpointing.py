"""Activation checkpointing. transformers' own acts only in training mode, which has dropout."""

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
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    if not layers:
        raise SettingsError("compute.activation_checkpointing: this model does not support it.")
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], hidden: Tensor, *more: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(hidden, *more, **options)
    # The reentrant kind needs an input with a gradient, which frozen embeddings do not give.
    return checkpoint(
        partial(forward, **options), hidden.requires_grad_(), *more, use_reentrant=True
    )
