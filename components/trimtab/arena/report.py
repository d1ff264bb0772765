"""An arena's results, as JSON and as one self-contained page."""

from collections.abc import Mapping
from pathlib import Path

from trimtab.arena.entries import Roster
from trimtab.arena.standings import rank
from trimtab.arena.trial import Trial
from trimtab.datasets.tasks import read_tasks
from trimtab.files import write_json, write_text
from trimtab.stability.events import events_of
from trimtab.tracking.pages import Chart, render


def write_report(
    folder: Path, roster: Roster, trials: list[Trial], failures: Mapping[str, str]
) -> None:
    contestants, done = rank(trials), [trial for trial in trials if trial.is_done]
    table = [
        {"name": each.name, **{name: each.success(name)._asdict() for name in ("last", "best")}}
        for each in contestants
    ]
    runs = [
        {
            "contestant": trial.entry.contestant,
            "seed": trial.entry.params["seed"],
            "tuned": roster.plan.candidates.get(trial.entry.candidate, {}),
            "is_tuning": trial.entry.is_tuning,
            "key": trial.key,
            **trial.result,
        }
        for trial in done
    ]
    write_json(folder / "results.json", {"contestants": table, "runs": runs, "failures": failures})
    over = "env_steps" if roster.budget.env_steps else "iteration"
    curves = {each.name: each.learning_curve(over) for each in contestants}
    means = [mean for mean, _ in curves.values()]
    context, tasks = trials[0].context, read_tasks(trials[0].fresh_tasks)
    page = render(
        "arena/report.html",
        title=f"Arena: {context.settings.model.name} on {context.settings.env.name}",
        plan=roster.plan,
        budget=roster.budget,
        tasks=len(tasks),
        is_fresh=tasks != context.tasks("validation"),
        contestants=contestants,
        charts=[Chart(name, mean, True, band, means) for name, (mean, band) in curves.items()],
        trials=done,
        failures=failures,
        events_of=events_of,
    )
    write_text(folder / "index.html", page)
