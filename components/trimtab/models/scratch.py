"""Builds a small random Llama or LLaVA and its tokenizer, for runs that download nothing."""

import json
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from trimtab.chat.formats import TAGS
from trimtab.models.processor import IMAGE_PROCESSOR_FILE, PROCESSOR_FILE, keep_processor
from trimtab.models.settings import Architecture, Tower
from trimtab.utils.hashing import derive_seed

_END = "<|end|>"
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>"]
_CHAT = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_IMAGE = "<image>"
_CHAT_WITH_IMAGES = _CHAT.replace(
    "{{ message.content }}",
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}"
    "{% endfor %}{% endif %}",
)


def build_tokenizer(
    text: str, extra: Sequence[str] = (), with_images: bool = False
) -> PreTrainedTokenizerFast:
    """Builds a tokenizer with one token for each byte, tag, word of `text` and `extra` string."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([_END, *_ROLES, *([_IMAGE] if with_images else [])])
    core.add_tokens([*TAGS, *sorted(set(re.findall("[A-Za-z][a-z]+", text))), *extra])
    template = _CHAT_WITH_IMAGES if with_images else _CHAT
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, chat_template=template)


def build_model(
    shape: Architecture, tokenizer: PreTrainedTokenizerFast, seed: int
) -> PreTrainedModel:
    """Builds a model whose random weights depend only on its shape and the seed."""
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=shape.width,
        intermediate_size=2 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        initializer_range=shape.init_std,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "scratch"))
        if shape.tower:
            return _with_tower(config, shape.tower, tokenizer.encode(_IMAGE)[0])
        return LlamaForCausalLM(config)


def _with_tower(text: LlamaConfig, tower: Tower, image_token_id: int) -> PreTrainedModel:
    """Builds a LLaVA with a SigLIP tower, which gives one token for each patch."""
    size = tower.grid * tower.patch
    vision = transformers.SiglipVisionConfig(
        hidden_size=tower.width,
        intermediate_size=2 * tower.width,
        num_hidden_layers=tower.layers,
        num_attention_heads=tower.heads,
        image_size=size,
        patch_size=tower.patch,
        vision_use_head=False,
    )
    features: dict[str, Any] = {"vision_feature_select_strategy": "full"}
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_index=image_token_id,
        image_seq_length=tower.grid**2,
        vision_feature_layer=-1,
        **features,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    files = {
        PROCESSOR_FILE: {"processor_class": "LlavaProcessor", "patch_size": tower.patch} | features,
        IMAGE_PROCESSOR_FILE: {
            "image_processor_type": "SiglipImageProcessor",
            "size": {"height": size, "width": size},
            # With dark pixels near zero, small sprites stand out and the tower learns sooner.
            "image_mean": [0.2] * 3,
            "image_std": [0.25] * 3,
        },
    }
    keep_processor(model, {name: json.dumps(each).encode() for name, each in files.items()})
    return model
