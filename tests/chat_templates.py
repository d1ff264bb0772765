"""Small chat templates in the syntax of each family of models, with that family's habits."""

from dataclasses import dataclass, field

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer


@dataclass(frozen=True)
class Family:
    template: str
    special: str
    end: str
    """The token that ends a plain reply."""
    call_end: str = ""
    added: str = ""
    """Tokens that are not marked as special."""
    parallel: bool = True
    options: dict = field(default_factory=dict)

    def tokenizer(self):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({symbol: at for at, symbol in enumerate(alphabet)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens(["<eos>", *self.special.split()])
        core.add_tokens(self.added.split())
        return PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<eos>", chat_template=self.template, **self.options
        )

    def chat_tokenizer(self, **prompt):
        """The configuration names no stop token, so each must be found in the template."""
        return ChatTokenizer(self.tokenizer(), PromptSettings(**{"format": "tools"} | prompt))


def each_call(syntax):
    return "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + syntax + "{% endfor %}"


def each_argument(syntax):
    value = "{{ v if v is string else v | tojson }}"
    return "{% for k, v in f.arguments.items() %}" + syntax.replace("VALUE", value) + "{% endfor %}"


def chatml(calls, opening=""):
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
        "{% elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1] }}"
        + calls
        + "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


QWEN = {
    "special": "<|im_start|> <|im_end|>",
    "added": "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    "end": "<|im_end|>",
}
FAMILIES = {
    "hermes": Family(chatml(each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>")), **QWEN),
    # It opens the reasoning itself.
    "qwen-xml": Family(
        chatml(
            each_call(
                "<tool_call>\n<function={{ f.name }}>\n"
                + each_argument("<parameter={{ k }}>\nVALUE\n</parameter>\n")
                + "</function>\n</tool_call>"
            ),
            opening="<think>\n",
        ),
        **QWEN,
    ),
    # It reads the clock, and refuses a second call.
    "llama": Family(
        "<|head|>{{ strftime_now('%d %b %Y, %H:%M') }}{{ tools | tojson if tools }}<|eot_id|>"
        "{% for m in messages %}<|head|>{{ m.role }}\n"
        "{% if m.tool_calls %}"
        "{{ raise_exception('One call only.') if m.tool_calls | length > 1 }}"
        + each_call("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}")
        + "{% else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant\n{% endif %}",
        special="<|head|> <|eot_id|>",
        end="<|eot_id|>",
        parallel=False,
    ),
    # It shows the system text only if the user spoke last, and checks the ids of calls.
    "mistral": Family(
        "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}"
        "{% elif m.role == 'assistant' %}{{ m.content }}"
        + each_call(
            "{{ raise_exception('Bad id.') if c.id | length != 9 }}"
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
        )
        + "</s>{% endif %}{% endfor %}",
        special="[AVAILABLE_TOOLS] [INST] [/INST] [TOOL_RESULTS] [TOOL_CALLS] [ARGS] </s>",
        end="</s>",
    ),
    # No token ends a turn. A reply ends with the token that starts the next message.
    "glm": Family(
        "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "<|{{ 'observation' if m.role == 'tool' else m.role }}|>{{ m.content }}"
        + each_call(
            "<tool_call>{{ f.name }}\n"
            + each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>VALUE</arg_value>\n")
            + "</tool_call>"
        )
        + "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
        special="<|system|> <|user|> <|assistant|> <|observation|>",
        added="<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        end="<|user|>",
        call_end="<|observation|>",
    ),
    # Results stand inside the model's turn, after which it opens the reasoning again.
    "gemma4": Family(
        '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
        "{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ show(v[k]) }}"
        "{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
        "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}"
        "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
        "{% if tools %}<|turn>system\n{{ tools | tojson }}<turn|>{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' %}{{ show(m.content) }}<tool_response|>"
        "{% else %}<|turn>{{ m.role }}\n"
        "{% if m.reasoning_content and m.tool_calls %}"
        "<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}{{ m.content }}"
        + each_call("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>")
        + "{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{% if messages[-1].role != 'tool' %}<|turn>model\n"
        "{% elif enable_thinking %}<|channel>thought\n{% endif %}{% endif %}",
        special='<|turn> <turn|> <|channel> <channel|> <|"|> <|tool_call> <tool_call|> '
        "<|tool_response> <tool_response|>",
        end="<turn|>",
        call_end="<|tool_response>",
    ),
    # It drops a second call and any later system message without a word.
    "gpt-oss": Family(
        "<|start|>system<|message|>{{ strftime_now('%Y-%m-%d') }}{% for t in tools or [] %}"
        "{{ '// ' + t.function.description }}{{ t.function.name }}{% endfor %}<|end|>"
        "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}<|start|>"
        "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
        "{{ raise_exception('Not both.') if m.content and m.thinking }}"
        "{% if m.content or m.thinking %}assistant<|channel|>analysis<|message|>"
        "{{ m.content or m.thinking }}<|end|><|start|>{% endif %}"
        "assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}<|call|>"
        "{% elif m.role == 'assistant' %}assistant<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
        "{% else %}{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        special="<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>",
        end="<|return|>",
        call_end="<|call|>",
        parallel=False,
    ),
    # It has no tools and no system role, and its roles must alternate.
    "gemma2": Family(
        "{% for m in messages %}"
        "{{ raise_exception('Alternate.') if m.role != loop.cycle('user', 'assistant') }}"
        "<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        special="<start_of_turn> <end_of_turn>",
        end="<end_of_turn>",
    ),
    # It skips the roles that it does not know, and ends a finished chat with a second token.
    "phi3": Family(
        "{% for m in messages if m.role in ('user', 'assistant') %}"
        "<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt else eos_token }}",
        special="<|end|>",
        added="<|user|> <|assistant|>",
        end="<|end|>",
    ),
    # Another token closes the text of a reply, before the one that ends the turn.
    "cohere": Family(
        "{% for m in messages %}<|TURN|>{{ m.role }}\n{{ m.content }}"
        "{{ '<|END_RESPONSE|>' if m.role == 'assistant' }}<eos>{% endfor %}"
        "{% if add_generation_prompt %}<|TURN|>assistant\n{% endif %}",
        special="<|TURN|> <|END_RESPONSE|>",
        end="<eos>",
    ),
    # Trimtab does not know this syntax, but the tokenizer says how to parse it.
    "response-template": Family(
        chatml(each_call("<|run|>{{ f.name }} {{ f.arguments | tojson }}<|ran|>")),
        special="<|im_start|> <|im_end|> <|run|> <|ran|>",
        added="<think> </think> <tool_response> </tool_response>",
        end="<|im_end|>",
        options={
            "response_template": {
                "start_anchor": "<|im_start|>assistant\n",
                "fields": {
                    "reasoning_content": {"open": "<think>", "close": "</think>"},
                    "tool_calls": {
                        "open_pattern": r"<\|run\|>(?P<name>\w+) ",
                        "close": "<|ran|>",
                        "repeats": True,
                        "content": "json",
                        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
                    },
                    "content": {},
                },
            }
        },
    ),
}
