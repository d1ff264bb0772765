"""Applies `torch.compile` to a model's layers and to single functions, for any number of tokens."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def compiled(function: Function) -> Function:
    """Returns the function compiled with dynamic shapes, so that a new size compiles nothing."""
    config, shape_config = map(
        import_module, ("torch._dynamo.config", "torch.fx.experimental._config")
    )
    # That fusion applies from a certain number of tokens, and each threshold would compile again.
    optimized = torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})

    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            # All of transformers' layers share one wrapper, so they share one limit too.
            config.patch(recompile_limit=64, specialize_float=True),
            # Otherwise two sizes that are equal by chance must stay equal.
            shape_config.patch(use_duck_shape=False),
        ):
            return optimized(*args, **kwargs)

    return cast(Function, call)


def decoder_layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Returns the transformer layers of the language model, without those of a vision tower."""
    modules = model.get_decoder().modules()
    return [each for each in modules if isinstance(each, GradientCheckpointingLayer)]


def compile_layers(model: PreTrainedModel) -> None:
    """Makes each layer run compiled in the passes of `run_tree` that ask for it.

    That fuses its norms, rotary embeddings and activations. Equal layers share one compilation.
    """
    for layer in decoder_layers(model):
        layer.forward = partial(_forward, layer)


def _forward(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward, tree_pass = type(layer).forward, kwargs.get("tree_pass")
    is_compiled = tree_pass is not None and tree_pass.compile
    return (compiled(forward) if is_compiled else forward)(layer, *args, **kwargs)
