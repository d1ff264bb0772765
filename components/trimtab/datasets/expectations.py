"""Runs a Great Expectations suite on a frame, and builds its Data Docs."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import great_expectations as gx
import pandas as pd
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations import ExpectColumnValuesToBeInSet
from great_expectations.expectations.expectation import Expectation

from trimtab.datasets.verdicts import DOCS_NAME, Finding
from trimtab.files import atomically

Suite = dict[str, Expectation]

_EPISODE_TEXT = ("reply", "error")
_EXAMPLES = 3
_EXAMPLE_WIDTH = 80


def expect_flag(column: str, value: bool, description: str, mostly: float = 1.0) -> Expectation:
    """Rows where the flag is null are not counted, so a flag can be about episodes or groups."""
    return ExpectColumnValuesToBeInSet(
        column=column, value_set=[value], mostly=mostly, description=description
    )


def run_suite(
    frame: pd.DataFrame, suite: Suite, folder: Path, shown: Sequence[str], quotes: bool
) -> dict[str, Finding]:
    """The findings by name, with the `shown` columns of a few offending rows."""
    shown = [column for column in shown if quotes or column not in _EPISODE_TEXT]
    for name, expectation in suite.items():
        expectation.meta = {"name": name}  # Results come back in any order.
    with TemporaryDirectory() as project:
        context = gx.get_context(mode="file", project_root_dir=project)
        context.variables.progress_bars = ProgressBarsConfig(globally=False)
        asset = context.data_sources.add_pandas("trimtab").add_dataframe_asset(folder.name)
        definition = gx.ValidationDefinition(
            name=folder.name,
            data=asset.add_batch_definition_whole_dataframe("all"),
            suite=context.suites.add(gx.ExpectationSuite(folder.name, list(suite.values()))),
        )
        validation = context.validation_definitions.add(definition)
        results: list[Any] = validation.run(batch_parameters={"dataframe": frame}).results
        context.build_data_docs()
        with atomically(folder / DOCS_NAME) as draft:
            shutil.copytree(Path(project, "gx/uncommitted/data_docs/local_site"), draft)
    by_name = {result.expectation_config.meta["name"]: result for result in results}
    return {name: _finding(suite[name], by_name[name], frame, shown) for name in suite}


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
        examples=[_example(row, columns.loc[row].dropna()) for row in rows[:_EXAMPLES]],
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
