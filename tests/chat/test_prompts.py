from dataclasses import replace

import torch

from helpers import always, lake_task, make_policy, make_rollouts, make_tokenizer
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.episodes import Row, Tokens
from trimtab.models.logprobs import LogprobModel

REPLY = "<think>secret</think><action>right</action>"
# Like Qwen3's: earlier replies lose their reasoning.
FORGETFUL = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}{% endfor %}"
    "<|assistant|>"
)


def turns_with(history):
    rollouts = make_rollouts(prompt=PromptSettings(history=history))
    return rollouts.rollout_one(always(REPLY), lake_task("P___G"), 0).turns


def test_no_history_shows_only_the_observation_after_a_constant_system_message():
    turns = turns_with(0)
    assert [turn.messages[1]["content"] for turn in turns] == ["P___G", "_P__G", "__P_G", "___PG"]
    assert all(turn.messages[0] == turns[0].messages[0] for turn in turns)
    assert "left, down, right, up" in turns[0].messages[0]["content"]


def test_recent_history_shows_numbered_steps_without_reasoning():
    assert turns_with(2)[-1].messages[-1]["content"] == (
        "Step 2:\n_P__G\nYou chose: right\n\nStep 3:\n__P_G\nYou chose: right\n\nStep 4:\n___PG"
    )


def test_full_history_is_one_growing_chat():
    contents = [message["content"] for message in turns_with("all")[2].messages[1:]]
    assert contents == ["P___G", REPLY, "_P__G", REPLY, "__P_G"]


def test_a_template_that_rewrites_earlier_turns_is_scored_as_it_was_shown():
    policy, tokenizer = make_policy(), make_tokenizer()
    tokenizer.chat_template = FORGETFUL
    chat_tokenizer = ChatTokenizer(tokenizer, PromptSettings())
    rows = [chat_tokenizer.row(turn) for turn in turns_with("all")]
    assert rows[1].ids[: len(rows[0].ids)] != rows[0].ids
    alone = [LogprobModel(policy.model, False, 64).compute_logprobs([row]).logp for row in rows]
    torch.testing.assert_close(policy.logprob_model.compute_logprobs(rows).logp, torch.cat(alone))


def test_templates_that_refuse_a_system_message_or_are_absent_still_show_the_rules():
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    for template in (refusing + "{{ messages[0].content }}", None):
        tokenizer = make_tokenizer()
        tokenizer.chat_template = template
        shown = tokenizer.decode(
            ChatTokenizer(tokenizer, PromptSettings()).encode_prompt(turns_with(0)[0].messages)
        )
        assert "Cross the ice" in shown
        assert "P___G" in shown


def test_ids_of_another_tokenizer_are_not_trained_on():
    chat_tokenizer, turn = make_policy().chat_tokenizer, turns_with(0)[0]
    own = replace(turn, tokens=Tokens(chat_tokenizer.hash, (1, 2), (3,), (0.0,)))
    foreign = replace(turn, tokens=Tokens("another", (1, 2), (3,), (0.0,)))
    assert chat_tokenizer.row(own) == Row((1, 2, 3), (False, False, True))
    assert chat_tokenizer.row(foreign) == chat_tokenizer.row(turn)


def test_history_is_left_out_of_a_prompt_that_would_be_too_long():
    prompt = PromptSettings(system="Lake", max_history_characters=60)
    turns = make_rollouts(prompt=prompt).rollout_one(always(REPLY), lake_task("P___G"), 0).turns
    assert ["Step" in turn.messages[-1]["content"] for turn in turns] == [False, True, False, False]
