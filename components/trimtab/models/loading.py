"""Loads a transformers model, and puts it into the form in which it is trained."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from trimtab.errors import DataError, TransientError


def load_pretrained(
    source: Path | str, dtype: torch.dtype, revision: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Loads a folder, or a model of the Hugging Face Hub by name, with its tokenizer."""
    try:
        model = AutoModelForCausalLM.from_pretrained(source, revision=revision, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision)
    except (OSError, ValueError, SafetensorError) as error:
        # A Hub model's name was checked earlier, so an OSError means a failed download.
        downloading = isinstance(source, str) and isinstance(error, OSError)
        cause = str(error).partition("\n")[0]
        raise (TransientError if downloading else DataError)(
            f"Cannot load {source} as a causal language model: {cause}"
        ) from error
    return model, tokenizer


def prepare_model(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    """Moves the model to its device and casts its parameters, in place."""
    # It stays in eval mode: with dropout, the sampler's and the trainer's log-probs differ.
    torch.nn.Module.to(model.eval(), device)
    for parameter in model.parameters():  # Buffers stay fp32, which RoPE needs.
        parameter.data = parameter.data.to(dtype)
