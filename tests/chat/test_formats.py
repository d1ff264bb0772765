import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.chat.formats import TAGS, TagFormat

prose = st.text(st.characters(exclude_characters="<"))


@pytest.mark.parametrize(
    ("reply", "action", "well_formed"),
    [
        ("<think>a < b</think><action>Up</action>", "Up", True),
        (" <THINK>\nhm\n</Think>\n<Action> go left </ACTION>\n", "go left", True),
        ("<action>up</action>", "up", False),
        ("Sure! <think></think><action>up</action>", "up", False),
        ("<think></think>so<action>up</action>", "up", False),
        ("<think></think><action>up</action>.", "up", False),
        ("<action>up</action><think></think>", "up", False),
        ("<think></think><action>up</action><action>down</action>", "up", False),
        ("<think><think></think><action>up</action>", "up", False),
        ("<think></think><action>up", "<think></think><action>up", False),
        ("x" * 50 + " I go LEFT", "x" * 20 + " I go LEFT", False),
        ("", "", False),
    ],
)
def test_a_malformed_reply_still_yields_an_action(reply, action, well_formed):
    parsed = TagFormat().parse(reply)
    assert (parsed.actions, parsed.well_formed) == ((action,), well_formed)


@given(prose, prose, st.booleans())
def test_what_is_written_reads_back(action, reasoning, thinking):
    parsed = TagFormat(thinking).parse(TagFormat(thinking).write(action, reasoning))
    assert parsed.well_formed
    assert parsed.actions == (action.strip(),)


@given(st.lists(st.sampled_from(TAGS), max_size=6))
def test_only_the_four_tags_in_order_are_well_formed(tags):
    assert TagFormat().parse(" ".join(tags)).well_formed == (tuple(tags) == TAGS)


def test_chinese_is_malformed_only_on_request():
    reply = "<think>\u4e0a</think><action>up</action>"
    assert [TagFormat(forbid_cjk=rule).parse(reply).well_formed for rule in (False, True)] == [1, 0]
