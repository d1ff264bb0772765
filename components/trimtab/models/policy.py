"""Loads the policy and prepares it for sampling and training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.models import budgets
from trimtab.models.budgets import TokenCosts
from trimtab.models.devices import DTYPES, choose_device, choose_precision, free_memory
from trimtab.models.kernels.cpu_linear import use_cpu_linear
from trimtab.models.loading import load_pretrained, prepare_model, stop_ids_of
from trimtab.models.logprobs import LogprobModel
from trimtab.models.probes import enable_fast_paths, enable_gpu_kernels
from trimtab.models.processor import build_image_processor, processor_files
from trimtab.models.settings import ComputeSettings, VisionSettings
from trimtab.models.vision import attach_vision

transformers_logging.disable_progress_bar()
_VISION = VisionSettings()


@dataclass(frozen=True)
class Policy:
    """Holds a causal language model with its tokenizer, its `LogprobModel` and its settings."""

    model: PreTrainedModel
    chat_tokenizer: ChatTokenizer
    logprob_model: LogprobModel
    prompt: PromptSettings
    compute: ComputeSettings
    part_prompts: Mapping[str, PromptSettings] = field(default_factory=dict)
    """The prompt settings that it was trained with, for the parts of a mixture that it knows."""

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompt: PromptSettings,
        compute: ComputeSettings,
        callback: Callback = NO_CALLBACK,
        train_tower: bool = False,
    ) -> Self:
        """Casts the model and moves it to its device, in place, and enables its fast paths.

        The tower of a model that takes pictures is frozen, unless `train_tower` is set.
        """
        device, precision = choose_device(compute), choose_precision(compute)
        compute = compute.model_copy(update={"precision": precision})
        prepare_model(model, device, DTYPES[precision])
        if images := build_image_processor(model.config, processor_files(model), tokenizer):
            attach_vision(model, images, train_tower, compute.image_cache_mb << 20)
        if device.type == "cuda":  # cuDNN's attention plans anew for every shape, which is slow.
            torch.backends.cuda.enable_cudnn_sdp(False)
        # Without gradients, a pass holds no more than it would with activation checkpointing.
        token_bytes = TokenCosts.of(model.config).checkpointed * model.dtype.itemsize
        tokens = budgets.tokens_per_pass(compute, free_memory(device), token_bytes)
        logprob_model = LogprobModel(model, False, tokens)
        logprob_model.callback = callback
        enable_fast_paths(logprob_model, compute.prefix_tree)
        if compute.prefix_tree:  # The padded path stays unmodified, as the tests' reference.
            use_cpu_linear(model)
        stop_ids = stop_ids_of(model.generation_config)
        chat_tokenizer = ChatTokenizer(tokenizer, prompt, stop_ids, images)
        chat_tokenizer.check()
        if added := sorted(chat_tokenizer.stop_ids - {*stop_ids}):
            # An export must stop where the template ends a turn, whatever serves it.
            model.generation_config.eos_token_id = [*stop_ids, *added]
        policy = cls(model, chat_tokenizer, logprob_model, prompt, compute)
        if policy.wants_gpu_kernels:
            enable_gpu_kernels(logprob_model)
        return policy

    @classmethod
    def load(
        cls,
        source: Path | str,
        prompt: PromptSettings,
        compute: ComputeSettings,
        callback: Callback = NO_CALLBACK,
        revision: str | None = None,
        vision: VisionSettings = _VISION,
    ) -> Self:
        """Loads a folder, or a model of the Hugging Face Hub by name."""
        dtype = DTYPES[choose_precision(compute)]
        model, tokenizer = load_pretrained(source, dtype, revision, vision.processor)
        return cls.of(model, tokenizer, prompt, compute, callback, vision.train_tower)

    @property
    def wants_gpu_kernels(self) -> bool:
        """Returns whether the GPU kernels apply. Each may still fail its check."""
        on_gpu = self.model.device.type == "cuda"
        return on_gpu and self.compute.compile and self.logprob_model.use_tree

    def cache_tokens(self) -> int:
        """Returns how many tokens a local sampler may cache, given the memory that is free now."""
        token_bytes = TokenCosts.of(self.model.config).cached * self.model.dtype.itemsize
        return budgets.cache_tokens(self.compute, free_memory(self.model.device), token_bytes)
