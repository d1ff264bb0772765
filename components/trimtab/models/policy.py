"""Loads the policy and prepares it for sampling and training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.errors import SettingsError
from trimtab.models.kernels.onednn_linear import use_onednn_linear
from trimtab.models.loading import load_pretrained, prepare_model
from trimtab.models.logprobs import LogprobModel, enable_tree
from trimtab.models.settings import ComputeSettings

transformers_logging.disable_progress_bar()
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Policy:
    """Holds a causal language model with its tokenizer, its `LogprobModel` and its settings."""

    model: PreTrainedModel
    chat_tokenizer: ChatTokenizer
    logprob_model: LogprobModel
    prompt: PromptSettings
    compute: ComputeSettings

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompt: PromptSettings,
        compute: ComputeSettings,
        callback: Callback = NO_CALLBACK,
    ) -> Self:
        """Casts the model and moves it to its device, in place, and enables the prefix tree."""
        prepare_model(model, choose_device(compute), _DTYPES[compute.precision])
        fallback_reason = enable_tree(model) if compute.prefix_tree else None
        if compute.prefix_tree:  # The padded path stays unmodified, as the tests' reference.
            use_onednn_linear(model)
        if fallback_reason:
            callback.on_message(
                f"This model takes the plain padded path, because {fallback_reason}."
            )
        stops = model.generation_config.eos_token_id
        stop_ids = [stops] if isinstance(stops, int) else stops or []
        logprob_model = LogprobModel(
            model, compute.prefix_tree and not fallback_reason, compute.tokens_per_pass
        )
        return cls(
            model, ChatTokenizer(tokenizer, prompt, stop_ids), logprob_model, prompt, compute
        )

    @classmethod
    def load(
        cls,
        source: Path | str,
        prompt: PromptSettings,
        compute: ComputeSettings,
        callback: Callback = NO_CALLBACK,
        revision: str | None = None,
    ) -> Self:
        """Loads a folder, or a model of the Hugging Face Hub by name."""
        model, tokenizer = load_pretrained(source, _DTYPES[compute.precision], revision)
        return cls.of(model, tokenizer, prompt, compute, callback)


def choose_device(compute: ComputeSettings) -> torch.device:
    """Returns the device that `compute.device` selects on this machine."""
    has_cuda = torch.cuda.is_available()
    if compute.device == "cuda" and not has_cuda:
        raise SettingsError("compute.device is cuda, but PyTorch finds no GPU. Use auto or cpu.")
    return torch.device("cuda" if has_cuda and compute.device != "cpu" else "cpu")
