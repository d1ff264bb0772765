from dataclasses import replace

import pytest

from helpers import make_group
from trimtab.datasets.settings import RolloutThresholds
from trimtab.datasets.validation import INVALID_REPLIES, check_rollouts
from trimtab.episodes import StopReason
from trimtab.utils.files import read_jsonl

HEALTHY = make_group([0, 1])
WON = HEALTHY.episodes[1]


def with_turn(**changes):
    odd = replace(WON, turns=(replace(WON.turns[0], **changes),))
    return replace(HEALTHY, episodes=(*HEALTHY.episodes, odd))


@pytest.mark.parametrize(
    ("failing", "group"),
    [
        ([], HEALTHY),
        (["valid_format"], with_turn(valid=False)),
        (["reply_truncation"], with_turn(stop_reason=StopReason.REPLY_LIMIT)),
        (
            ["prompt_truncation"],
            replace(
                HEALTHY, episodes=(WON, replace(WON, turns=(), stop_reason=StopReason.PROMPT_LIMIT))
            ),
        ),
        (
            ["errors"],
            replace(HEALTHY, errors=(replace(WON, stop_reason=StopReason.ERROR, error="boom"),)),
        ),
        (["contrast"], make_group([1, 1])),
    ],
)
def test_each_fault_fails_its_own_expectation(tmp_path, failing, group):
    findings = check_rollouts([group] * 4, RolloutThresholds(), tmp_path)
    assert [name for name, finding in findings.items() if not finding.passed] == failing
    assert all(findings[name].examples for name in failing)


def test_thresholds_are_settings(tmp_path):
    lenient = RolloutThresholds(min_valid_format=0.6, min_contrast=0)
    findings = check_rollouts([with_turn(valid=False), make_group([1, 1])], lenient, tmp_path)
    assert all(finding.passed for finding in findings.values())


@pytest.mark.parametrize("show_text", [True, False])
def test_invalid_replies_are_listed_with_their_reasons(tmp_path, show_text):
    reason = "There is no such tool: 'secret'."
    groups = [with_turn(valid=False, reply="a secret", invalid_reason=reason)] * 2
    finding = check_rollouts(groups, RolloutThresholds(), tmp_path, show_text)["valid_format"]
    assert finding.observed == "2 of 6 unexpected. There is no such tool (2)."
    assert (reason in finding.examples[0]) == show_text
    text = {"reason": reason, "reply": "a secret"} if show_text else {}
    listed = {"task_id": "task", "episode": 2, "turn": 0, "reason": "There is no such tool"} | text
    assert read_jsonl(tmp_path / INVALID_REPLIES) == [listed] * 2
