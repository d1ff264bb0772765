"""Builds a tiny random model of each family, for the checks on a CPU and on a GPU.

Each keeps what sets its family apart, at a size where leaving it out changes the log-probs:
windows are shorter than a test's rows, soft caps are near the size of the logits, and biases,
norms and attention sinks are away from their initial values.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

VOCAB_SIZE = 320
"""Ids from 316 upwards stand for images, audio or video in the multimodal models."""
WINDOW = 12
ORIGINAL_CONTEXT = 48
"""The length beyond which Phi's LongRoPE takes its long factors."""

_BODY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_GEMMA2 = _ALTERNATING | {
    "query_pre_attn_scalar": 16,
    "attn_logit_softcapping": 1.0,
    "final_logit_softcapping": 3.0,
}
_GEMMA3 = _ALTERNATING | {"query_pre_attn_scalar": 16}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": 2 * _ALTERNATING["layer_types"],
    "sliding_window": WINDOW,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
_PHI3 = {
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1 + at / 100 for at in range(12)],
        "long_factor": [1.0 + at for at in range(12)],
    },
}
_GLM_MOE = _EXPERTS | {"n_routed_experts": 4}
_GLM_LATENT = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
}
_GPT_OSS = _ALTERNATING | {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150_000.0,
        "factor": 4.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 256,
    },
}


def language_model(model_type: str, **changes: Any) -> PreTrainedModel:
    """Builds a tiny fp32 model in eval mode. `changes` override fields of its configuration."""
    return _build(AutoModelForCausalLM, model_type, _BODY | changes)


def _multimodal(model_type: str, text: dict[str, Any], **fields: Any) -> PreTrainedModel:
    fields |= {"text_config": _BODY | text}
    return _build(AutoModelForImageTextToText, model_type, fields)


def _build(auto_class: Any, model_type: str, fields: dict[str, Any]) -> PreTrainedModel:
    # Eager attention is the only kind that honours soft caps and sinks on every device.
    needs_eager = model_type in ("gemma2", "gpt_oss")
    config = AutoConfig.for_model(model_type, **deepcopy(fields))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class.from_config(config, attn_implementation="eager" if needs_eager else None)
        for name, tensor in model.state_dict().items():
            if name.endswith("sinks"):
                tensor.normal_(1.0, 1.0)
            elif (tensor.ndim == 1 and tensor.is_floating_point()) or name.endswith("bias"):
                tensor.add_(0.1 * torch.randn_like(tensor))
    return model.eval()


FAMILIES: dict[str, Callable[[], PreTrainedModel]] = {
    "Llama": partial(language_model, "llama"),
    "Qwen2": partial(language_model, "qwen2", tie_word_embeddings=True),
    "Qwen2-MoE": partial(
        language_model, "qwen2_moe", **_EXPERTS, num_experts=4, shared_expert_intermediate_size=32
    ),
    "Qwen3": partial(language_model, "qwen3", tie_word_embeddings=True),
    "Qwen3-MoE": partial(language_model, "qwen3_moe", **_EXPERTS, num_experts=4),
    "Qwen3.5": partial(language_model, "qwen3_5_text", **_QWEN3_5),
    "Gemma 2": partial(language_model, "gemma2", **_GEMMA2),
    "Gemma 3": partial(language_model, "gemma3_text", **_GEMMA3),
    "Gemma 3, multimodal": partial(
        _multimodal,
        "gemma3",
        _GEMMA3,
        vision_config=_TOWER | {"image_size": 16, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=317,
        eoi_token_index=318,
        image_token_index=319,
    ),
    "Gemma 4": partial(language_model, "gemma4_text", **_GEMMA4),
    "Gemma 4, multimodal": partial(
        _multimodal,
        "gemma4",
        _GEMMA4,
        vision_config=_TOWER
        | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        image_token_id=319,
        video_token_id=318,
        audio_token_id=317,
    ),
    "Mistral": partial(language_model, "mistral", sliding_window=WINDOW),
    "Mistral 3, multimodal": partial(
        _multimodal,
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        vision_config=_TOWER | {"model_type": "pixtral", "image_size": 16, "patch_size": 8},
        image_token_index=319,
        tie_word_embeddings=False,
    ),
    "Phi": partial(language_model, "phi3", **_PHI3),
    "GLM": partial(language_model, "glm4"),
    "GLM-MoE": partial(language_model, "glm4_moe", **_GLM_MOE),
    "GLM-MoE-Lite": partial(language_model, "glm4_moe_lite", **_GLM_MOE, **_GLM_LATENT),
    "gpt-oss": partial(language_model, "gpt_oss", **_GPT_OSS),
}
"""Maps a family's name to a function that builds its model, with the same weights each time."""
