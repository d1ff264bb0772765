"""Loads a transformers model, and puts it into the form in which it is trained."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.errors import DataError, TransientError
from trimtab.models.processor import (
    VISION_TYPES,
    build_image_processor,
    keep_processor,
    read_chat_template,
    read_processor,
)
from trimtab.models.rope import fix_frequencies

# These take text alone as a causal language model does, but transformers does not list them as one.
_IMAGE_TEXT_MODELS = ("mistral3", *VISION_TYPES)
_DEQUANTIZERS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def auto_class(config: PretrainedConfig) -> Any:
    """Returns the transformers `AutoModel...` class that builds this model for training.

    Raises:
        DataError: If the model is not a causal language model, or is quantized in a way that
            cannot be undone.
    """
    if (method := _quantization(config)) and method not in _DEQUANTIZERS:
        raise DataError(
            f"This model is quantized with {method}, and such weights cannot be trained. "
            f"Use its unquantized checkpoint. Only {' and '.join(_DEQUANTIZERS)} are dequantized."
        )
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if config.model_type in _IMAGE_TEXT_MODELS:
        return AutoModelForImageTextToText
    raise DataError(
        f"A model of the type '{config.model_type}' cannot be trained: transformers has no causal "
        f"language model for it, and it is none of {', '.join(_IMAGE_TEXT_MODELS)}."
    )


def load_config(source: Path | str, revision: str | None = None) -> PretrainedConfig:
    """Loads a model's configuration, without its weights."""
    with _loading(source):
        config: PretrainedConfig = AutoConfig.from_pretrained(source, revision=revision)
    return config


def load_pretrained(
    source: Path | str,
    dtype: torch.dtype,
    revision: str | None = None,
    image_options: Mapping[str, Any] | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Loads a folder, or a model of the Hugging Face Hub by name, with its tokenizer.

    `image_options` change the settings of its image processor.
    """
    model = load_model(source, dtype, revision)
    with _loading(source):
        keep_processor(model, read_processor(model.config, source, revision, image_options))
        return model, _load_tokenizer(model.config, source, revision)


def load_chat_tokenizer(
    source: Path | str,
    prompt: PromptSettings,
    revision: str | None = None,
    image_options: Mapping[str, Any] | None = None,
) -> ChatTokenizer:
    """Loads a model's tokenizer, its stop tokens and any image processor, without its weights."""
    config = load_config(source, revision)
    with _loading(source):
        generation = GenerationConfig.from_model_config(config)
        with suppress(OSError):  # The file is optional.
            generation = GenerationConfig.from_pretrained(source, revision=revision or "main")
        tokenizer = _load_tokenizer(config, source, revision)
        files = read_processor(config, source, revision, image_options)
        image_processor = build_image_processor(config, files, tokenizer)
    return ChatTokenizer(tokenizer, prompt, stop_ids_of(generation), image_processor)


def _load_tokenizer(
    config: PretrainedConfig, source: Path | str, revision: str | None
) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(source, revision=revision)
    if template := read_chat_template(config, source, revision):
        tokenizer.chat_template = template
    return tokenizer


def stop_ids_of(generation: GenerationConfig) -> list[int]:
    """Returns the tokens that end generation, which a config may give as one number."""
    stops = generation.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


def load_model(
    source: Path | str, dtype: torch.dtype, revision: str | None = None, strict: bool = False
) -> PreTrainedModel:
    """Loads a model into CPU memory, dequantized. A weight that the source lacks is an error.

    Args:
        source: A folder, or the name of a model on the Hugging Face Hub.
        dtype: The type of its parameters.
        revision: A Hub revision.
        strict: Whether a stored weight that the model does not use is an error too.
    """
    with _loading(source):
        config = AutoConfig.from_pretrained(source, revision=revision)
        loader, options = auto_class(config), {}
        if method := _quantization(config):
            options["quantization_config"] = _DEQUANTIZERS[method](dequantize=True)
        model, report = loader.from_pretrained(
            source,
            revision=revision,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **options,
        )
    if misshapen := [name for name, *_ in report["mismatched_keys"]]:
        raise DataError(f"{source} has weights of the wrong shape: {_listed(misshapen)}.")
    if missing := report["missing_keys"]:
        raise DataError(f"{source} lacks weights, which would be random: {_listed(missing)}.")
    if strict and (unused := report["unexpected_keys"]):
        raise DataError(f"{source} has weights that the model does not use: {_listed(unused)}.")
    return cast(PreTrainedModel, model)


def prepare_model(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    """Moves the model to its device, casts its parameters and fixes its RoPE, in place."""
    if getattr(model, "is_quantized", False):
        raise DataError("This model is quantized, and such weights cannot be trained.")
    fix_frequencies(model)
    # It stays in eval mode: with dropout, the sampler's and the trainer's log-probs differ.
    torch.nn.Module.to(model.eval(), device)
    for parameter in model.parameters():  # Buffers stay fp32, which RoPE needs.
        parameter.data = parameter.data.to(dtype)


@contextmanager
def _loading(source: Path | str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError, DataError) as error:
        # A Hub model's name was checked earlier, so an OSError means a failed download.
        downloading = isinstance(source, str) and isinstance(error, OSError)
        cause = str(error).partition("\n")[0]
        raise (TransientError if downloading else DataError)(
            f"Cannot load {source} as a causal language model: {cause}"
        ) from error


def _quantization(config: PretrainedConfig) -> str | None:
    for each in (config, config.get_text_config()):
        if stored := getattr(each, "quantization_config", None):
            return str(dict(stored).get("quant_method", "an unnamed method"))
    return None


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more
