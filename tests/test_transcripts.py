import re
from dataclasses import replace

from helpers import make_tokenizer
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.datasets.importers import read_conversation
from trimtab.transcripts import trained_text


def chat_tokenizer():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    return ChatTokenizer(tokenizer, PromptSettings(format="tools"))


def episode_of(*texts):
    roles = ("user", "assistant") * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return read_conversation({"messages": messages, "task_id": "t"})


def test_turns_that_extend_each_other_are_one_sequence_with_the_trained_replies_marked():
    episode = episode_of("Lake?", "left", "Café?", "down", "Now?", "up")
    first, second, third = episode.turns
    episode = replace(episode, turns=(first, replace(second, train=False), third))
    task, counts, text = trained_text(chat_tokenizer(), episode).split("\n")
    assert task == "=== Task t"
    assert counts.endswith("of which the 4 in ⟦ ⟧ are trained")
    assert text == (
        "<|user|>Lake?<|end|><|assistant|>⟦left<|end|>⟧<|user|>Café?<|end|><|assistant|>down<|end|>"
        "<|user|>Now?<|end|><|assistant|>⟦up<|end|>⟧"
    )


def test_a_turn_with_another_history_is_a_sequence_of_its_own():
    turns = (*episode_of("Lake?", "left").turns, *episode_of("Now?", "up").turns)
    text = trained_text(chat_tokenizer(), replace(episode_of("?", "up"), turns=turns))
    assert re.findall("Sequence (. of .)", text) == ["1 of 2", "2 of 2"]
    assert text.endswith("\n<|user|>Now?<|end|><|assistant|>⟦up<|end|>⟧")


def test_colour_only_adds_to_the_marks_and_control_characters_are_visible():
    episode = episode_of("\x1b[2JLake?", "left")
    plain, coloured = (trained_text(chat_tokenizer(), episode, each) for each in (False, True))
    assert "\x1b" not in plain
    assert "\\x1b[2JLake?" in plain
    assert coloured != plain == re.sub("\x1b\\[\\d+m", "", coloured)
