"""An arena's table, in the terminal."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from trimtab.arena.report import Contestant


def show_leaderboard(contestants: list[Contestant], page: Path) -> None:
    headings = ("last policy", "95% interval", "best", "collapsed", "rollbacks")
    table = Table("", *(Column(each, justify="right") for each in headings), box=box.SIMPLE_HEAD)
    for each in contestants:
        last = each.success("last")
        table.add_row(
            Text(each.name),
            f"{last.estimate:.1%}",
            f"{last.low:.1%} to {last.high:.1%}",
            f"{each.success('best').estimate:.1%}",
            f"{each.total('collapsed'):.0f} of {len(each.trials)}",
            f"{each.total('rollbacks'):.0f}",
        )
    Console().print(table)
    print(f"Report  {page}")
