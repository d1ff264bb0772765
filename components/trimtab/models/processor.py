"""Carries a multimodal model's processor files from its source to its exports.

vLLM does not start on such a model without them. They are copied as they are, since loading a
processor needs torchvision.
"""

from pathlib import Path

from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_ATTRIBUTE = "trimtab_processor_files"


def is_multimodal(model: PreTrainedModel) -> bool:
    """Returns whether the language model is only one part of this model."""
    return model.config.get_text_config() is not model.config


def read_processor(model: PreTrainedModel, source: Path | str, revision: str | None) -> None:
    """Keeps the source's processor files with the model, as the source may be gone by an export."""
    paths = {
        name: cached_file(
            source, name, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        for name in (_FILES if is_multimodal(model) else ())
    }
    files = {name: Path(path).read_bytes() for name, path in paths.items() if path}
    setattr(model, _ATTRIBUTE, files)


def write_processor(model: PreTrainedModel, folder: Path) -> None:
    """Writes the files that `read_processor` kept, if there are any."""
    for name, content in getattr(model, _ATTRIBUTE, {}).items():
        (folder / name).write_bytes(content)
