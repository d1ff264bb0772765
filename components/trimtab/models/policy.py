"""A language model with all that it takes to prompt, score and save it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging as transformers_logging

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.errors import DataError, SettingsError, TransientError
from trimtab.models.kernels.onednn_linear import use_onednn_linear
from trimtab.models.logprobs import LogprobModel, enable_tree
from trimtab.models.settings import ComputeSettings

transformers_logging.disable_progress_bar()
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Policy:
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
        # Never in training mode: dropout would make a policy differ from itself.
        torch.nn.Module.to(model.eval(), choose_device(compute))
        for parameter in model.parameters():  # Not the buffers: bf16 would blur the positions.
            parameter.data = parameter.data.to(_DTYPES[compute.precision])
        obstacle = enable_tree(model) if compute.prefix_tree else None
        if compute.prefix_tree:  # The plain path stays stock, as the oracle.
            use_onednn_linear(model)
        if obstacle:
            callback.on_message(f"This model takes the plain padded path, because {obstacle}.")
        stops = model.generation_config.eos_token_id
        stop_ids = [stops] if isinstance(stops, int) else stops or []
        logprob_model = LogprobModel(
            model, compute.prefix_tree and not obstacle, compute.tokens_per_pass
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
        try:
            model = AutoModelForCausalLM.from_pretrained(
                source, revision=revision, dtype=_DTYPES[compute.precision]
            )
            tokenizer = AutoTokenizer.from_pretrained(source, revision=revision)
        except (OSError, ValueError, SafetensorError) as error:
            # A Hub model's name was checked before, so its download is what broke off.
            downloading = isinstance(source, str) and isinstance(error, OSError)
            cause = str(error).partition("\n")[0]
            raise (TransientError if downloading else DataError)(
                f"Cannot load {source} as a causal language model: {cause}"
            ) from error
        return cls.of(model, tokenizer, prompt, compute, callback)


def choose_device(compute: ComputeSettings) -> torch.device:
    has_cuda = torch.cuda.is_available()
    if compute.device == "cuda" and not has_cuda:
        raise SettingsError("compute.device is cuda, but PyTorch finds no GPU. Use auto or cpu.")
    return torch.device("cuda" if has_cuda and compute.device != "cpu" else "cpu")
