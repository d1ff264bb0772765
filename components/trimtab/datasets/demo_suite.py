"""What demonstrations must be like before they are cloned."""

import json
import math
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from great_expectations import expectations as gxe

from trimtab.datasets.expectations import Suite, expect_flag, run_suite
from trimtab.datasets.settings import DemoThresholds
from trimtab.datasets.storage import NULLABLE, SCHEMA, read_table
from trimtab.datasets.verdicts import Finding
from trimtab.episodes import StopReason
from trimtab.policy.formats import ReplyFormat
from trimtab.rollout.settings import CollectSettings, RolloutSettings

_SHOWN = ("episode", "turn", "task_id", "reply")
_REQUIRED = [name for name in SCHEMA.names if name not in NULLABLE]


@dataclass(frozen=True)
class DemoSuite:
    thresholds: DemoThresholds
    collect: CollectSettings
    limits: RolloutSettings
    format: ReplyFormat
    held_out: Set[str]

    def check(self, path: Path, folder: Path, quotes: bool = True) -> dict[str, Finding]:
        table = read_table(path)
        schema = gxe.ExpectTableColumnsToMatchSet(
            column_set=SCHEMA.names, exact_match=False, description="Every column is there."
        )
        suite: Suite = {"schema": schema}
        frame = table.to_pandas()
        if set(SCHEMA.names) <= set(frame) and self.collect.source != "none":
            derived = pd.DataFrame(map(self._derive, table.to_pylist()), columns=_DERIVED)
            frame = frame.assign(**derived, duplicate=_duplicates(frame))
            suite |= self._shape() | self._content()
        return run_suite(frame, suite, folder, _SHOWN, quotes)

    def _derive(self, row: dict[str, Any]) -> tuple[Any, ...]:
        values = [row["score"], *(reward["value"] for reward in row["rewards"] or ())]
        return (
            _flaw(row),
            self.format.parse(row["reply"] or "").well_formed if row["train"] else None,
            len(row["prompt_ids"]) if row["prompt_ids"] else math.nan,
            len(row["reply_ids"]) if row["reply_ids"] else math.nan,
            all(value is not None and math.isfinite(value) for value in values),
            row["task_id"] in self.held_out,
        )

    def _shape(self) -> Suite:
        least = self.thresholds.min_episodes
        return {
            "episodes": gxe.ExpectColumnUniqueValueCountToBeBetween(
                column="episode",
                min_value=least,
                description=f"There are at least {least} episodes (validate_demos.min_episodes).",
            ),
            "readable": gxe.ExpectColumnValuesToBeNull(
                column="flaw", description="Every turn is complete and can be read."
            ),
            "turns_unique": gxe.ExpectCompoundColumnsToBeUnique(
                column_list=["episode", "turn"], description="No turn is stored twice."
            ),
            "trainable": gxe.ExpectColumnDistinctValuesToContainSet(
                column="train", value_set=[True], description="Some turn is marked for training."
            ),
            **{
                f"{part}_length": gxe.ExpectColumnValuesToBeBetween(
                    column=f"{part}_tokens",
                    max_value=getattr(self.limits, f"max_{part}_tokens"),
                    description=f"No {part} is longer than rollout.max_{part}_tokens.",
                )
                for part in ("prompt", "reply")
            },
        }

    def _content(self) -> Suite:
        suite = {
            "tags": expect_flag("well_formed", True, "Every trained reply has the reply format."),
            "rewards": expect_flag("finite_rewards", True, "Rewards and scores are finite."),
            "duplicates": expect_flag(
                "duplicate",
                False,
                "Episodes do not repeat each other (validate_demos.max_duplicate_share).",
                mostly=1 - self.thresholds.max_duplicate_share,
            ),
            "no_held_out_task": expect_flag(
                "held_out", False, "No episode plays a validation or test task."
            ),
        }
        if self.collect.require_success:
            suite["success"] = expect_flag("success", True, "Every episode succeeded.")
        if self.collect.min_score is not None:
            suite["score"] = gxe.ExpectColumnValuesToBeBetween(
                column="score",
                min_value=self.collect.min_score,
                description="Every episode scored at least collect.min_score.",
            )
        return suite


_DERIVED = ["flaw", "well_formed", "prompt_tokens", "reply_tokens", "finite_rewards", "held_out"]


def _flaw(row: dict[str, Any]) -> str | None:
    """Why a row could not be read back as a turn."""
    if missing := [name for name in _REQUIRED if row[name] is None]:
        return f"no {missing[0]}"
    if row["tokenizer"] and not (row["prompt_ids"] and row["reply_ids"] and row["logprobs"]):
        return "a tokenizer, but no ids"
    if not {row["stop_reason"], row["episode_stop_reason"]} <= set(StopReason):
        return "an unknown stop reason"
    try:
        has_messages = [
            (message["role"], message["content"]) for message in json.loads(row["messages"])
        ]
    except (ValueError, TypeError, KeyError):
        has_messages = []
    return None if has_messages else "messages that are not a JSON list of roles and contents"


def _duplicates(frame: pd.DataFrame) -> pd.Series:
    """On each episode's first row, whether an earlier episode has the same task and replies."""
    seen: set[tuple[Any, ...]] = set()
    flags = pd.Series(None, index=frame.index, dtype=object)
    task_ids, replies = frame["task_id"].tolist(), frame["reply"].tolist()
    for rows in frame.groupby("episode").indices.values():
        content = (task_ids[rows[0]], *(replies[row] for row in rows))
        flags.iat[rows[0]] = content in seen
        seen.add(content)
    return flags
