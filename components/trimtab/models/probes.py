"""Checks each fast path against a simpler one at start-up, on the very model that will run."""

import logging
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.episodes import Row
from trimtab.models.kernels.block_attention import BlockAttention
from trimtab.models.kernels.compilation import compile_layers, decoder_layers
from trimtab.models.kernels.tree_attention import (
    TREE_ATTENTION,
    TREE_OR_EAGER_ATTENTION,
    run_tree,
)
from trimtab.models.logprobs import LogprobModel, rounding_error, sliding_window
from trimtab.models.prefix_tree import PrefixTree

_SHORT_ROWS = [Row.of_turn((5, 6, 7), reply) for reply in ((8, 9, 10), (8, 11, 12), (13, 14, 15))]
# In bf16, merging an adapter rounds each weight, and one token's routing to experts can flip.
MAX_MEAN_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.2}
_MAX_GRADIENT_ERROR = {torch.float32: 1e-2, torch.bfloat16: 0.4}


def failure_of(check: Callable[[], str | None]) -> str | None:
    """Returns the reason that a check gives, or the first line of the error that it raises."""
    try:
        return check()
    except Exception as error:  # An unsupported architecture or compiler can raise anything.
        logging.getLogger(__name__).debug("A start-up check failed.", exc_info=True)
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def enable_fast_paths(logprob_model: LogprobModel, prefix_tree: bool) -> None:
    """Turns on the chunked head and, if asked, the prefix tree, where they match the model's own.

    The model's callback is told about a path that cannot be taken.
    """
    model, say = logprob_model.model, logprob_model.callback.on_message
    expected = logprob_model.compute_logprobs(_SHORT_ROWS).logp

    def compare(where: str) -> str | None:
        found = logprob_model.compute_logprobs(_SHORT_ROWS).logp
        agrees = torch.allclose(found, expected, atol=rounding_error(model))
        return None if agrees else f"its log-probabilities differ {where}"

    def try_tree() -> str | None:
        model.set_attn_implementation(
            TREE_OR_EAGER_ATTENTION if original == "eager" else TREE_ATTENTION
        )
        return _unsupported_layers(model) or compare("on a tree")

    original, logprob_model.use_chunked_head = model.config._attn_implementation, True
    if reason := failure_of(partial(compare, "when its output layer runs separately")):
        logprob_model.use_chunked_head = False
        if not prefix_tree:
            say(f"This model computes all its logits at once, in more memory, because {reason}.")
    elif prefix_tree:
        logprob_model.use_tree = True
        if reason := failure_of(try_tree):
            logprob_model.use_tree = False
            model.set_attn_implementation(original)
    if reason and prefix_tree:
        say(f"This model takes the plain padded path, because {reason}.")


def _unsupported_layers(model: PreTrainedModel) -> str | None:
    """Finds what short rows cannot show, such as a window that only the model's own mask has."""
    config, windows = model.config.get_text_config(), list[int | None]()
    kinds = list(getattr(config, "layer_types", None) or ())
    if other := set(kinds) - {"full_attention", "sliding_attention"}:
        return f"it has layers of the type {min(other)}"

    class Recorder(BlockAttention):
        def attend(
            self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
        ) -> Tensor:
            windows.append(options.get("sliding_window"))
            return super().attend(query, key, value, options)

    (tree := PrefixTree()).add(_SHORT_ROWS[0].ids)
    with torch.no_grad():
        run_tree(model, tree.take_new(), planner=Recorder)
    window = sliding_window(model) if hasattr(type(config), "sliding_window") else None
    expected = [window if kind == "sliding_attention" else None for kind in kinds]
    if windows and windows != (expected or [window] * len(windows)):
        return "its layers do not pass their sliding window to the attention function"
    return None


def enable_gpu_kernels(logprob_model: LogprobModel) -> None:
    """Turns on FlexAttention and compiled layers, and checks their log-probabilities."""
    model = logprob_model.model
    logprob_model.use_flex = True
    if model._can_compile_fullgraph:
        compile_layers(model)
        logprob_model.compile_layers = True
    check_gpu_kernels(logprob_model, gradients=False)


def check_gpu_kernels(logprob_model: LogprobModel, gradients: bool) -> None:
    """Compares the GPU kernels with the reference path, and turns off those that fail, aloud.

    This is also when they compile. With `gradients` it checks the backward pass too.
    """
    if not logprob_model.use_flex:
        return
    model, say = logprob_model.model, logprob_model.callback.on_message
    rows, reference = probe_rows(model), LogprobModel(model, True, 0)
    try:
        expected_logp, expected_grad = _logp_and_gradient(reference, rows, gradients)
    except torch.OutOfMemoryError:
        say("The GPU kernels were not checked, as the reference path does not fit in memory.")
        return

    def compare() -> str | None:
        candidate = LogprobModel(model, True, 0)  # A critic would give values, not log-probs.
        candidate.use_flex, candidate.compile_layers = True, logprob_model.compile_layers
        logp, grad = _logp_and_gradient(candidate, rows, gradients)
        if reason := describe_gap(logp, expected_logp, model):
            return reason
        error = float((grad - expected_grad).norm() / expected_grad.norm().clamp(min=1e-12))
        is_close = error <= _MAX_GRADIENT_ERROR[model.dtype]
        return None if is_close else f"the gradient is off by {error:.0%}"

    if logprob_model.compile_layers:
        if not (reason := failure_of(compare)):
            return
        logprob_model.compile_layers = False
        say(f"The model's layers run uncompiled, which is slower, because {reason}.")
    if reason := failure_of(compare):
        logprob_model.use_flex = False
        say(f"Training does not use FlexAttention, and is slower, because {reason}.")


def probe_rows(model: PreTrainedModel) -> list[Row]:
    """Returns four rows of random tokens, with shared prefixes that span several blocks."""
    rng, ids = random.Random(0), range(min(model.config.get_text_config().vocab_size, 256))
    prompt = tuple(rng.choices(ids, k=300))
    return [
        Row.of_turn(prompt[:length], tuple(rng.choices(ids, k=170)))
        for length in (300, 300, 200, 70)
    ]


def describe_gap(found: Tensor, expected: Tensor, model: PreTrainedModel) -> str | None:
    """Says how far two sets of log-probabilities are apart, if that is more than rounding."""
    gap = float((found - expected).abs().mean())
    is_close = gap <= MAX_MEAN_GAP[model.dtype] or not expected.isfinite().all()
    return None if is_close else f"the log-probabilities are off by {gap:.2g} on average"


def _logp_and_gradient(
    logprob_model: LogprobModel, rows: Sequence[Row], gradients: bool
) -> tuple[Tensor, Tensor]:
    """The gradient is the first trained layer's, since that has passed through all the others."""
    with torch.set_grad_enabled(gradients):
        logp = logprob_model(rows).logp
    layers = decoder_layers(logprob_model.model) if gradients else []
    by_layer = ([each for each in layer.parameters() if each.requires_grad] for layer in layers)
    if not (parameters := next(filter(None, by_layer), None)):
        return logp, logp.new_zeros(1)
    grads = torch.autograd.grad(logp.mean(), parameters, materialize_grads=True)
    return logp.detach(), torch.cat([each.flatten().float() for each in grads])
