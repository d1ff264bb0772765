"""Builds a small random Llama and its tokenizer, for runs that download nothing."""

import re
from collections.abc import Sequence

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from trimtab.chat.formats import TAGS
from trimtab.models.settings import Architecture
from trimtab.utils.hashing import derive_seed

_END = "<|end|>"
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>"]
_CHAT = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def build_tokenizer(text: str, extra: Sequence[str] = ()) -> PreTrainedTokenizerFast:
    """Builds a tokenizer with one token for each byte, tag, word of `text` and `extra` string."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([_END, *_ROLES])
    core.add_tokens([*TAGS, *sorted(set(re.findall("[A-Za-z][a-z]+", text))), *extra])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, chat_template=_CHAT)


def build_model(
    shape: Architecture, tokenizer: PreTrainedTokenizerFast, seed: int
) -> LlamaForCausalLM:
    """Builds a Llama whose random weights depend only on its shape and the seed."""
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
        return LlamaForCausalLM(config)
