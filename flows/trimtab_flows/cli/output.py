"""Prints the results of a run or an evaluation."""

import math
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from trimtab.settings import Settings
from trimtab.training.reward_hacking import hacking_warnings
from trimtab.training.state import events_of
from trimtab.utils.files import read_json, read_jsonl
from trimtab.workspace import Workspace


def show_results(results: Mapping[str, Mapping[str, Any]]) -> None:
    """Prints a table with one row for each model's evaluation summary, and for each part's."""
    k = min((max(map(int, result["pass_at_k"])) for result in results.values()), default=1)
    passes = [f"pass@{k}"] if k > 1 else []
    headings = ("success", "95% interval", *passes, "score", "valid format", "tasks")
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table("model", *columns, box=box.SIMPLE_HEAD)
    rows = (
        row
        for model, result in results.items()
        for row in ((model, result), *((f"  {k}", v) for k, v in result.get("by_env", {}).items()))
    )
    for name, result in rows:
        table.add_row(
            Text(name),
            f"{result['success']:.1%}",
            f"{result['low']:.1%} to {result['high']:.1%}",
            *(f"{result['pass_at_k'].get(str(k), math.nan):.1%}" for _ in passes),
            f"{result['score']:.3g}",
            f"{result['valid_format']:.1%}",
            str(result["tasks"]),
        )
    Console().print(table)


def show_run(workspace: Workspace, settings: Settings, version: str, status: str) -> None:
    """Prints a finished run's evaluation, the guard's events, and where to look next."""
    evaluation = read_json(workspace.reports / "evaluation.json")
    show_results({name: evaluation[name] for name in ("base", "sft", "rl")})
    gains = {f"  {name}": each for name, each in evaluation["rl_vs_sft"].get("by_env", {}).items()}
    for name, each in ({"RL over SFT": evaluation["rl_vs_sft"]} | gains).items():
        gain, low, high = (100 * each[key] for key in ("difference", "low", "high"))
        print(f"{name}: {gain:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f}).")
    records = read_jsonl(workspace.reports / "rl.jsonl")
    for iteration, event in events_of(records):
        print(f"Iteration {iteration}: {event.text}")
    for warning in hacking_warnings(records):
        print(warning)
    print(f"\nRegistered  models:/{settings.registry.name}/{version}, {status}")
    print(f"Report      {workspace.reports / 'index.html'}")
    print(f"Failures    {_program('trimtab')} episodes --failed")
    part = f" --part {next(iter(settings.parts))}" if settings.is_mixture else ""
    print(f"Watch it    {_program('trimtab')} play --model models/rl{part}")
    print(f"All curves  {_program('trimtab')} ui")


def _program(name: str) -> str:
    """Returns how to call a program of this virtual environment, which may not be active."""
    program = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(program) or not program.exists():
        return name
    inside = program.is_relative_to(Path.cwd())
    return shlex.quote(str(program.relative_to(Path.cwd()) if inside else program))
