"""What the warm start's own rollouts must be like before RL is worth starting."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from trimtab.algorithms.filters import is_flat
from trimtab.datasets.expectations import expect_flag, run_suite
from trimtab.datasets.settings import RolloutThresholds
from trimtab.datasets.verdicts import Finding
from trimtab.episodes import Group, StopReason

_SHOWN = ("task_id", "reply", "error", "returns")
_FLAGS = ("valid", "reply_cut", "prompt_too_long", "failed", "has_contrast")


def check_rollouts(
    groups: Sequence[Group], thresholds: RolloutThresholds, folder: Path, quotes: bool = True
) -> dict[str, Finding]:
    frame = pd.DataFrame(
        (row for group in groups for row in _rows(group)), columns=[*_SHOWN, *_FLAGS], dtype=object
    )
    suite = {
        "valid_format": expect_flag(
            "valid",
            True,
            f"At least {thresholds.min_valid_format:.0%} of turns are valid "
            "(validate_rollouts.min_valid_format). If not, clone more or for longer.",
            mostly=thresholds.min_valid_format,
        ),
        "reply_truncation": expect_flag(
            "reply_cut",
            False,
            f"At most {thresholds.max_truncated:.0%} of replies reach rollout.max_reply_tokens.",
            mostly=1 - thresholds.max_truncated,
        ),
        "prompt_truncation": expect_flag(
            "prompt_too_long",
            False,
            f"At most {thresholds.max_truncated:.0%} of episodes pass rollout.max_prompt_tokens.",
            mostly=1 - thresholds.max_truncated,
        ),
        "errors": expect_flag(
            "failed",
            False,
            f"The environment raises in at most {thresholds.max_errors:.0%} of episodes.",
            mostly=1 - thresholds.max_errors,
        ),
        "contrast": expect_flag(
            "has_contrast",
            True,
            f"At least {thresholds.min_contrast:.0%} of groups have returns that differ "
            "(validate_rollouts.min_contrast). If not, the tasks are too hard or too easy for RL.",
            mostly=thresholds.min_contrast,
        ),
    }
    return run_suite(frame, suite, folder, _SHOWN, quotes)


def _rows(group: Group) -> Iterator[dict[str, Any]]:
    """A row for the group, one for each episode and one for each turn, each with its own flags."""
    task = {"task_id": group.task.id}
    returns = " ".join(f"{value:.3g}" for value in group.returns)
    yield task | {"returns": returns, "has_contrast": not is_flat(group)}
    for episode in (*group.episodes, *group.errors):
        outgrown = episode.stop_reason is StopReason.PROMPT_LIMIT
        yield task | {
            "error": episode.error,
            "failed": bool(episode.error),
            "prompt_too_long": outgrown,
        }
        for turn in episode.turns:
            cut = turn.stop_reason is StopReason.REPLY_LIMIT
            yield task | {"reply": turn.reply, "valid": turn.valid, "reply_cut": cut}
