"""Validates demonstrations and rollouts with Great Expectations, and builds the Data Docs.

The checks' names and descriptions are stored in `verdict.json`, which later stages hash. Editing
them makes those stages rerun.
"""

import json
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import great_expectations as gx
import pandas as pd
import pyarrow as pa
from great_expectations import expectations as gxe
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations import ExpectColumnValuesToBeInSet
from great_expectations.expectations.expectation import Expectation

from trimtab.algorithms.filters import is_flat
from trimtab.chat.formats import ReplyFormat
from trimtab.datasets.settings import DemoThresholds, RolloutThresholds
from trimtab.datasets.storage import NULLABLE, OPTIONAL, SCHEMA, read_table, stored_images
from trimtab.datasets.verdicts import DOCS_NAME, Finding
from trimtab.episodes import Group, StopReason, by_part, count_invalid_reasons, in_part, part_of
from trimtab.errors import DataError, ImageError
from trimtab.images import ImageTable, images_of
from trimtab.rollout.settings import CollectSettings, RolloutSettings
from trimtab.utils.files import atomic_write, write_jsonl

Suite = dict[str, Expectation]

INVALID_REPLIES = f"{DOCS_NAME}/invalid_replies.jsonl"

_TEXT_COLUMNS = ("reply", "error", "invalid_reason")
_MAX_EXAMPLES = 3
_EXAMPLE_WIDTH = 120

_DEMO_COLUMNS = ("episode", "turn", "task_id", "reply")
_COLUMNS = [name for name in SCHEMA.names if name not in OPTIONAL]
_REQUIRED_COLUMNS = [name for name in _COLUMNS if name not in NULLABLE]
_DERIVED_COLUMNS = [
    "flaw",
    "well_formed",
    "prompt_tokens",
    "reply_tokens",
    "finite_rewards",
    "held_out",
]

_ROLLOUT_COLUMNS = ("task_id", "reply", "invalid_reason", "error", "returns")
_ROLLOUT_FLAGS = ("valid", "reply_cut", "prompt_too_long", "failed", "has_contrast")


@dataclass(frozen=True)
class DemoSuite:
    """Checks that stored demonstrations are readable and suitable for SFT."""

    thresholds: DemoThresholds
    collect: CollectSettings
    limits: RolloutSettings
    format: ReplyFormat
    held_out: Set[str]
    """The ids of the validation and test tasks, which no demonstration may use."""

    def check(self, path: Path, folder: Path, show_text: bool = True) -> dict[str, Finding]:
        """Validates the demonstrations of one environment, as `check_demos` does."""
        return check_demos({"": self}, path, folder, show_text)

    def _expect(
        self, table: pa.Table, numbers: Sequence[int], images: ImageTable
    ) -> tuple[pd.DataFrame, Suite]:
        """Returns the frame to validate and its checks. `numbers` are its rows in the file."""
        schema = gxe.ExpectTableColumnsToMatchSet(
            column_set=_COLUMNS, exact_match=False, description="Every column is there."
        )
        suite: Suite = {"schema": schema}
        frame = table.select([name for name in table.column_names if name != "pngs"]).to_pandas()
        if set(_COLUMNS) <= set(frame) and self.collect.source != "none":
            rows = table.to_pylist()
            derived = pd.DataFrame(
                (self._derived_columns(row, images) for row in rows), columns=_DERIVED_COLUMNS
            )
            frame = frame.assign(**derived, duplicate=_duplicates(frame))
            suite |= self._structure_checks() | self._content_checks()
        return frame.set_axis(numbers), suite

    def _derived_columns(self, row: dict[str, Any], images: ImageTable) -> tuple[Any, ...]:
        values = [row["score"], *(reward["value"] for reward in row["rewards"] or ())]
        return (
            _row_problem(row, images),
            self.format.parse(row["reply"] or "").well_formed if row["train"] else None,
            len(row["prompt_ids"]) if row["prompt_ids"] else math.nan,
            len(row["reply_ids"]) if row["reply_ids"] else math.nan,
            all(value is not None and math.isfinite(value) for value in values),
            row["task_id"] in self.held_out,
        )

    def _structure_checks(self) -> Suite:
        minimum = self.thresholds.min_episodes
        return {
            "episodes": gxe.ExpectColumnUniqueValueCountToBeBetween(
                column="episode",
                min_value=minimum,
                description=f"There are at least {minimum} episodes (validate_demos.min_episodes).",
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

    def _content_checks(self) -> Suite:
        suite = {
            "tags": _expect_flag("well_formed", True, "Every trained reply has the reply format."),
            "rewards": _expect_flag("finite_rewards", True, "Rewards and scores are finite."),
            "duplicates": _expect_flag(
                "duplicate",
                False,
                "Episodes do not repeat each other (validate_demos.max_duplicate_share).",
                mostly=1 - self.thresholds.max_duplicate_share,
            ),
            "no_held_out_task": _expect_flag(
                "held_out", False, "No episode plays a validation or test task."
            ),
        }
        if self.collect.require_success:
            suite["success"] = _expect_flag("success", True, "Every episode succeeded.")
        if self.collect.min_score is not None:
            suite["score"] = gxe.ExpectColumnValuesToBeBetween(
                column="score",
                min_value=self.collect.min_score,
                description="Every episode scored at least collect.min_score.",
            )
        return suite


def check_demos(
    suites: Mapping[str, DemoSuite], path: Path, folder: Path, show_text: bool = True
) -> dict[str, Finding]:
    """Validates an episode file, and returns the findings by the name of their check.

    Args:
        suites: The checks for each part of a mixture, or under "" those for one environment.
        path: The Parquet file of demonstrations.
        folder: The report folder, in which the Data Docs are written.
        show_text: Whether examples of failing rows may include episode text.
    """
    table = read_table(path)
    # A picture is stored once, in a row that may be another part's.
    images = _readable_images(table.select([*{"pngs"} & {*table.column_names}]).to_pylist())
    if "" in suites or "task_id" not in table.column_names:
        checks = {
            name: each._expect(table, range(len(table)), images) for name, each in suites.items()
        }
        return _run_suites(checks, folder, _DEMO_COLUMNS, show_text)
    rows: dict[str, list[int]] = {name: [] for name in suites}
    for row, task_id in enumerate(map(str, table["task_id"].to_pylist())):
        if part_of(task_id) not in rows:
            raise DataError(f"{path}, row {row}: the task {task_id} is in no part of the mixture.")
        rows[part_of(task_id)].append(row)
    checks = {
        name: suites[name]._expect(table.take(pa.array(own, pa.int64())), own, images)
        for name, own in rows.items()
    }
    return _run_suites(checks, folder, _DEMO_COLUMNS, show_text)


def _readable_images(rows: list[dict[str, Any]]) -> ImageTable:
    table = stored_images(rows)
    for name, image in list(table.images.items()):
        try:
            image.to_pil()
        except ImageError:
            del table.images[name]
    return table


def _row_problem(row: dict[str, Any], images: ImageTable) -> str | None:
    """Returns why a row cannot be read back as a turn, or None if it can."""
    if missing := [name for name in _REQUIRED_COLUMNS if row[name] is None]:
        return f"no {missing[0]}"
    if row["tokenizer"] and not (row["prompt_ids"] and row["reply_ids"] and row["logprobs"]):
        return "a tokenizer, but no ids"
    if not {row["stop_reason"], row["episode_stop_reason"]} <= set(StopReason):
        return "an unknown stop reason"
    try:
        messages = json.loads(row["messages"])
        messages_read = [(message["role"], message["content"]) for message in messages]
        if {*images_of(messages), *(row.get("image_hashes") or ())} - images.images.keys():
            return "a picture that is missing or corrupt"
    except (ValueError, TypeError, KeyError):
        messages_read = []
    return None if messages_read else "messages that are not a JSON list of roles and contents"


def _duplicates(frame: pd.DataFrame) -> pd.Series:
    """Flags the first row of each episode whose task and turns repeat an earlier episode's."""
    seen: set[tuple[Any, ...]] = set()
    flags = pd.Series(None, index=frame.index, dtype=object)
    turns = list(frame[["task_id", "messages", "tools", "reply", "train"]].itertuples(index=False))
    for rows in frame.groupby("episode").indices.values():
        content = tuple(turns[row] for row in rows)
        flags.iat[rows[0]] = content in seen
        seen.add(content)
    return flags


def check_rollouts(
    groups: Sequence[Group],
    thresholds: RolloutThresholds | Mapping[str, RolloutThresholds],
    folder: Path,
    show_text: bool = True,
) -> dict[str, Finding]:
    """Checks that RL can learn from these rollouts, and returns the findings by name.

    Args:
        groups: Sample rollouts of the policy that RL will start from.
        thresholds: The shares at which each check fails, or those of each part of a mixture.
        folder: The report folder, in which the Data Docs are written.
        show_text: Whether examples of failing rows may include episode text.
    """
    parts = by_part(groups) or {"": list(groups)}
    if not isinstance(thresholds, Mapping):
        thresholds = dict.fromkeys(parts, thresholds)
    checks = {name: _expect_rollouts(own, thresholds[name]) for name, own in parts.items()}
    findings = _run_suites(checks, folder, _ROLLOUT_COLUMNS, show_text)
    for name, own in parts.items():
        if not (finding := findings[in_part(name, "valid_format")]).passed:
            finding.observed += f". {count_invalid_reasons(own)}"
    write_jsonl(folder / INVALID_REPLIES, _invalid_replies(groups, show_text))
    return findings


def _expect_rollouts(
    groups: Sequence[Group], thresholds: RolloutThresholds
) -> tuple[pd.DataFrame, Suite]:
    frame = pd.DataFrame(
        (row for group in groups for row in _rollout_rows(group)),
        columns=[*_ROLLOUT_COLUMNS, *_ROLLOUT_FLAGS],
        dtype=object,
    )
    suite = {
        "valid_format": _expect_flag(
            "valid",
            True,
            f"At least {thresholds.min_valid_format:.0%} of turns are valid "
            "(validate_rollouts.min_valid_format). If not, clone more or for longer.",
            mostly=thresholds.min_valid_format,
        ),
        "reply_truncation": _expect_flag(
            "reply_cut",
            False,
            f"At most {thresholds.max_truncated:.0%} of replies reach rollout.max_reply_tokens.",
            mostly=1 - thresholds.max_truncated,
        ),
        "prompt_truncation": _expect_flag(
            "prompt_too_long",
            False,
            f"At most {thresholds.max_truncated:.0%} of episodes pass rollout.max_prompt_tokens.",
            mostly=1 - thresholds.max_truncated,
        ),
        "errors": _expect_flag(
            "failed",
            False,
            f"The environment raises in at most {thresholds.max_errors:.0%} of episodes.",
            mostly=1 - thresholds.max_errors,
        ),
        "contrast": _expect_flag(
            "has_contrast",
            True,
            f"At least {thresholds.min_contrast:.0%} of groups have returns that differ "
            "(validate_rollouts.min_contrast). If not, the tasks are too hard or too easy for RL.",
            mostly=thresholds.min_contrast,
        ),
    }
    return frame, suite


def _invalid_replies(groups: Sequence[Group], show_text: bool) -> Iterator[dict[str, Any]]:
    for group in groups:
        for index, episode in enumerate(group.episodes):
            for number, turn in enumerate(episode.turns):
                if turn.valid:
                    continue
                kind = turn.invalid_kind
                place = {"task_id": group.task.id, "episode": index, "turn": number}
                text = {"reason": turn.invalid_reason or kind, "reply": turn.reply}
                yield place | (text if show_text else {"reason": kind})


def _rollout_rows(group: Group) -> Iterator[dict[str, Any]]:
    """Yields one row for the group, each episode and each turn, with that level's flags only."""
    task = {"task_id": group.task.id}
    returns = " ".join(f"{value:.3g}" for value in group.returns)
    yield task | {"returns": returns, "has_contrast": not is_flat(group)}
    for episode in (*group.episodes, *group.errors):
        is_prompt_too_long = episode.stop_reason is StopReason.PROMPT_LIMIT
        yield task | {
            "error": episode.error,
            "failed": episode.is_error,
            "prompt_too_long": is_prompt_too_long,
        }
        for turn in episode.turns:
            is_truncated = turn.stop_reason is StopReason.REPLY_LIMIT
            # The last turn of a failed episode may never have been judged.
            valid = None if episode.is_error else turn.valid
            text = {"reply": turn.reply, "invalid_reason": turn.invalid_reason or None}
            yield task | text | {"valid": valid, "reply_cut": is_truncated}


def _expect_flag(column: str, value: bool, description: str, mostly: float = 1.0) -> Expectation:
    """Expects a boolean column to equal `value`. Null rows are not counted."""
    return ExpectColumnValuesToBeInSet(
        column=column, value_set=[value], mostly=mostly, description=description
    )


def _run_suites(
    checks: Mapping[str, tuple[pd.DataFrame, Suite]],
    folder: Path,
    shown: Sequence[str],
    show_text: bool,
) -> dict[str, Finding]:
    """Runs each part's suite, and writes their Data Docs. Examples have the `shown` columns."""
    shown = [column for column in shown if show_text or column not in _TEXT_COLUMNS]
    findings = {}
    with TemporaryDirectory() as project:
        context = gx.get_context(mode="file", project_root_dir=project)
        context.variables.progress_bars = ProgressBarsConfig(globally=False)
        source = context.data_sources.add_pandas("trimtab")
        for part, (frame, suite) in checks.items():
            for name, expectation in suite.items():
                expectation.meta = {"name": name}  # Results come back in any order.
            title = f"{folder.name}-{part}" if part else folder.name
            definition = gx.ValidationDefinition(
                name=title,
                data=source.add_dataframe_asset(title).add_batch_definition_whole_dataframe("all"),
                suite=context.suites.add(gx.ExpectationSuite(title, list(suite.values()))),
            )
            validation = context.validation_definitions.add(definition)
            results: list[Any] = validation.run(batch_parameters={"dataframe": frame}).results
            by_name = {result.expectation_config.meta["name"]: result for result in results}
            for name in suite:
                findings[in_part(part, name)] = _finding(suite[name], by_name[name], frame, shown)
        context.build_data_docs()
        with atomic_write(folder / DOCS_NAME) as draft:
            shutil.copytree(Path(project, "gx/uncommitted/data_docs/local_site"), draft)
    return findings


def _finding(
    expectation: Expectation, outcome: Any, frame: pd.DataFrame, shown: Sequence[str]
) -> Finding:
    rows = [] if outcome.success else outcome.result.get("partial_unexpected_index_list") or []
    columns = frame.filter([*dict.fromkeys([*shown, getattr(expectation, "column", "")])])
    return Finding(
        passed=bool(outcome.success),
        expectation=expectation.expectation_type,
        description=expectation.description or "",
        observed=_observed(outcome.result),
        examples=[_example(row, columns.loc[row].dropna()) for row in rows[:_MAX_EXAMPLES]],
    )


def _observed(result: Mapping[str, Any]) -> str:
    if "unexpected_count" in result:
        counted = result["element_count"] - (result.get("missing_count") or 0)
        return f"{result['unexpected_count']} of {counted} unexpected"
    if missing := result.get("details", {}).get("mismatched", {}).get("missing"):
        return f"no column {', '.join(missing)}"
    return str(result.get("observed_value", "nothing to measure"))


def _example(number: int, row: pd.Series) -> str:
    cells = {name: repr(cell) if isinstance(cell, str) else str(cell) for name, cell in row.items()}
    return f"row {number}: " + ", ".join(f"{k}={v[:_EXAMPLE_WIDTH]}" for k, v in cells.items())
