"""A small Qwen3 with tied embeddings, and a template that thinks in Qwen3's way."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3VLConfig

from helpers import make_tokenizer

# Earlier replies lose their reasoning, and with thinking off the prompt ends in an empty block.
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' and not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
# From the published config.json files.
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 36}
_COMMON = _HEADS | {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
QWEN3_4B = Qwen3Config(
    **_COMMON, hidden_size=2560, intermediate_size=9728, tie_word_embeddings=True
)
QWEN3_8B = Qwen3Config(**_COMMON, hidden_size=4096, intermediate_size=12288)
# The language model is Qwen3-4B's size, and the tower has transformers' default size.
QWEN3_VL_4B = Qwen3VLConfig(
    text_config=_COMMON | {"hidden_size": 2560, "intermediate_size": 9728},
    vision_config={"out_hidden_size": 2560},
    tie_word_embeddings=True,
)


def write_small_qwen(folder):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    config = Qwen3Config(
        **SMALL,
        num_attention_heads=2,
        num_key_value_heads=1,
        vocab_size=len(tokenizer) + 7,  # As in Qwen, some rows have no token.
        tie_word_embeddings=True,
        initializer_range=0.08,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
