"""Writes a tiny random vision-language model of each family, as a Hugging Face folder.

Each has its family's processor, and a chat template that writes pictures as the family's does.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from trimtab.models import scratch
from trimtab.models.processor import write_processor
from trimtab.models.settings import Architecture, Tower

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "pad_token_id": None,
}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
_PARTS = (
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'PICTURE' }}"
    "{% endfor %}"
)
_PARTS_OR_STRING = (
    "{% if message.content is string %}{{ message.content }}{% else %}" + _PARTS + "{% endif %}"
)
_WORDS = "Lake Sokoban left down right up"


def _tokenizer(special: list[str], content: str) -> PreTrainedTokenizerFast:
    tokenizer = scratch.build_tokenizer(_WORDS)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ message.content }}", content)
    return tokenizer


def _write(
    folder: Path, tokenizer: PreTrainedTokenizerFast, files: dict[str, Any], **fields: Any
) -> Path:
    fields["text_config"] |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**fields))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_smolvlm(folder: Path) -> Path:
    """A picture becomes up to four tiles and an overview, with four slots each.

    Its template takes only lists of parts, and lies in `chat_template.json`.
    """
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    tokenizer = _tokenizer(special, _PARTS.replace("PICTURE", "<image>"))
    template, tokenizer.chat_template = tokenizer.chat_template, None
    files = {
        "chat_template.json": {"chat_template": template},
        "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
    }
    tower = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    return _write(
        folder,
        tokenizer,
        files,
        model_type="idefics3",
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=_TOWER | tower,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )


def write_qwen3_vl(folder: Path) -> Path:
    """A picture keeps its shape, with one slot for each 8x8 pixels and 24 at most."""
    special = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = _tokenizer(special, _PARTS_OR_STRING.replace("PICTURE", "".join(special[:3])))
    patches = {"patch_size": 4, "temporal_patch_size": 2}
    sizes = patches | {"merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 24 * 64}}
    files = {
        "preprocessor_config.json": sizes | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": sizes | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    tower = {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
    keys = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    return _write(
        folder,
        tokenizer,
        files,
        model_type="qwen3_vl",
        text_config=_TEXT | {"rope_parameters": rope | {"mrope_interleaved": True}},
        vision_config=_TOWER | patches | tower | {"deepstack_visual_indexes": [0, 1]},
        **dict(zip(keys, tokenizer.convert_tokens_to_ids(special), strict=True)),
    )


def write_llava(folder: Path) -> Path:
    """This is the model that `model.scratch.tower` builds, with nine slots for any picture."""
    tokenizer = scratch.build_tokenizer(_WORDS, with_images=True)
    shape = Architecture(layers=2, width=64, heads=2, tower=Tower(grid=3, width=64))
    (model := scratch.build_model(shape, tokenizer, 0)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_processor(model, folder)
    return folder


VISION_FAMILIES: dict[str, Callable[[Path], Path]] = {
    "SmolVLM": write_smolvlm,
    "Qwen3-VL": write_qwen3_vl,
    "LLaVA": write_llava,
}
