"""Builds models of Qwen3's shapes with random weights, so that a GPU run downloads nothing."""

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast, Qwen3Config

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_KEYS += ("num_key_value_heads", "head_dim", "vocab_size")
QWEN3 = {
    "toy": (64, 128, 2, 4, 2, 16, 1024),
    "0.6B": (1024, 3072, 28, 16, 8, 128, 151936),
    "1.7B": (2048, 6144, 28, 16, 8, 128, 151936),
    "4B": (2560, 9728, 36, 32, 8, 128, 151936),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_qwen3(size: str, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Builds a model on `DEVICE` that is about as sure of its next token as a trained one."""
    config = Qwen3Config(**dict(zip(_KEYS, QWEN3[size], strict=True)), tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.lm_head.weight.data.normal_(0, 8 / config.hidden_size**0.5)
    # Without random signs, tied embeddings would make it repeat its last token.
    model.model.norm.weight.data.normal_().sign_()
    return model


def id_tokenizer() -> PreTrainedTokenizerFast:
    """Builds a tokenizer for trainers that insist on one, though the workloads give token ids."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel({"<pad>": 0, "<end>": 1}, unk_token="<pad>")),
        pad_token="<pad>",
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }}<end>{% endfor %}",
    )


def synchronize() -> None:
    """Waits for the GPU, so that a clock measures its work."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
