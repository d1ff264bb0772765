"""Says which models take pictures, and builds their processors from their files.

The files stay with a model from its source to its exports, since vLLM does not start on a
multimodal model without them. Nothing here needs torchvision.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from trimtab.chat.image_processor import ImageProcessor
from trimtab.episodes import Ids
from trimtab.errors import DataError, SettingsError
from trimtab.utils.hashing import digest
from trimtab.utils.settings import suggest

VISION_TYPES = ("idefics3", "llava", "qwen3_vl")
"""The values of `model_type` that can be trained on pictures."""
PROCESSOR_FILE, IMAGE_PROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"
_TEMPLATE_FILE = "chat_template.json"
_FILES = (PROCESSOR_FILE, IMAGE_PROCESSOR_FILE, "video_preprocessor_config.json")
_ATTRIBUTE = "trimtab_processor_files"

ProcessorFiles = dict[str, bytes]


def is_multimodal(model: PreTrainedModel) -> bool:
    """Returns whether the language model is only one part of this model."""
    return model.config.get_text_config() is not model.config


def require_vision(config: PretrainedConfig, name: object) -> None:
    """Raises a SettingsError that names the model, unless it can be trained on pictures."""
    if (kind := config.model_type) in VISION_TYPES:
        return
    text = config.get_text_config()
    if getattr(config, "vision_config", None) is None:
        cause = "it takes only text"
    elif kind in ("gemma3", "paligemma") or getattr(text, "use_bidirectional_attention", None):
        cause = "it attends in both directions within a picture, which a prefix tree cannot do"
    else:
        cause = "Trimtab cannot run its vision tower"
    raise SettingsError(
        f"The run needs a model that takes pictures, and {name} ({kind}) does not, because "
        f"{cause}. Use a model of the type {', '.join(VISION_TYPES)}, such as SmolVLM or Qwen3-VL, "
        "or give a new model a tower with model.scratch.tower."
    )


def banned_ids(config: PretrainedConfig) -> Ids:
    """Returns the tokens that stand for the features of pictures and videos, never for text."""
    if config.model_type not in VISION_TYPES:
        return ()
    found = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
    return tuple(each for each in found if each is not None)


def read_processor(
    config: PretrainedConfig,
    source: Path | str,
    revision: str | None,
    options: Mapping[str, Any] | None = None,
) -> ProcessorFiles:
    """Reads a multimodal model's processor files, with `options` set in its image processor's."""
    names = _FILES if config.get_text_config() is not config else ()
    files = {name: each for name in names if (each := _read(source, name, revision)) is not None}
    if not options:
        return files
    require_vision(config, source)
    changed = _image_settings(files) | dict(options)
    known = sorted(_image_processor(config, _image_settings(files)).valid_kwargs.__annotations__)
    if unknown := [key for key in options if key not in known]:
        raise SettingsError(
            f"model.vision.processor: unknown key '{unknown[0]}'. {suggest(unknown[0], known)}"
        )
    files[IMAGE_PROCESSOR_FILE] = json.dumps(changed, indent=2).encode()
    if "image_processor" in (nested := json.loads(files.get(PROCESSOR_FILE, "{}"))):
        files[PROCESSOR_FILE] = json.dumps(nested | {"image_processor": changed}, indent=2).encode()
    return files


def read_chat_template(
    config: PretrainedConfig, source: Path | str, revision: str | None
) -> str | None:
    """Returns the template that an older vision-language model keeps apart from its tokenizer."""
    stored = _read(source, _TEMPLATE_FILE, revision) if config.model_type in VISION_TYPES else None
    return json.loads(stored).get("chat_template") if stored else None


def keep_processor(model: PreTrainedModel, files: ProcessorFiles) -> None:
    """Keeps the processor's files with the model, as the source may be gone by an export."""
    setattr(model, _ATTRIBUTE, files)


def processor_files(model: PreTrainedModel) -> ProcessorFiles:
    """Returns the files that `keep_processor` kept, if there are any."""
    return getattr(model, _ATTRIBUTE, {})


def write_processor(model: PreTrainedModel, folder: Path) -> None:
    for name, content in processor_files(model).items():
        (folder / name).write_bytes(content)


def build_image_processor(
    config: PretrainedConfig, files: ProcessorFiles, tokenizer: PreTrainedTokenizerBase
) -> ImageProcessor | None:
    """Builds the processor of a model that takes pictures, and returns None for any other.

    Raises:
        DataError: The files are missing, or do not fit the model.
    """
    if config.model_type not in VISION_TYPES:
        return None
    image_settings, settings = _image_settings(files), json.loads(files.get(PROCESSOR_FILE, "{}"))
    settings = {key: value for key, value in settings.items() if not key.endswith("_processor")}
    parts = {"image_processor": _image_processor(config, image_settings), "tokenizer": tokenizer}
    processor = _processor_class(config.model_type).from_dict(settings, **parts)
    if processor.image_token_id != config.image_token_id:
        raise DataError(
            f"The model's image token has the id {config.image_token_id}, but its tokenizer gives "
            f"{processor.image_token} the id {processor.image_token_id}."
        )
    return ImageProcessor(processor, digest([image_settings, settings]), banned_ids(config))


def _read(source: Path | str, name: str, revision: str | None) -> bytes | None:
    path = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path).read_bytes() if path else None


def _image_settings(files: ProcessorFiles) -> dict[str, Any]:
    """Newer folders nest them in the processor's file, which then takes precedence."""
    nested = json.loads(files.get(PROCESSOR_FILE, "{}")).get("image_processor")
    if not (settings := nested or json.loads(files.get(IMAGE_PROCESSOR_FILE, "{}"))):
        raise DataError(f"This vision-language model lacks its {IMAGE_PROCESSOR_FILE}.")
    return dict(settings)


def _image_processor(config: PretrainedConfig, settings: Mapping[str, Any]) -> Any:
    """Always takes Pillow's, so that the pixels do not depend on what else is installed."""
    with TemporaryDirectory() as folder:
        (Path(folder) / IMAGE_PROCESSOR_FILE).write_text(json.dumps(settings))
        return transformers.AutoImageProcessor.from_pretrained(folder, config=config, backend="pil")


@cache
def _processor_class(model_type: str) -> Any:
    if model_type == "idefics3":
        return transformers.Idefics3Processor
    if model_type == "llava":
        return transformers.LlavaProcessor

    class WithoutVideo(transformers.Qwen3VLProcessor):
        """Has no video processor, which would need torchvision. The signature lists its parts."""

        def __init__(self, image_processor: Any, tokenizer: Any) -> None:
            super().__init__(image_processor, tokenizer)  # type: ignore[no-untyped-call]

    return WithoutVideo
