"""The commands and their flags. It imports no heavy library, so that `--help` answers at once."""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from trimtab.episodes import SPLITS
from trimtab.recipes import arena_names, recipe_names

_MODEL = "a folder, a Hugging Face name, models:/NAME/VERSION or models:/NAME@ALIAS"
_VERSION = "its number or alias"
_FROM_CHAMPION = "train the champion further, on the tasks and logs that are new to it"


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of every command and flag."""
    parser = argparse.ArgumentParser(
        prog="trimtab", description="Train multi-turn LLM agents with reinforcement learning."
    )
    parser.add_argument("--version", action="version", version=f"trimtab {version('trimtab')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    init = command("init", "make a workspace: git, DVC, params.yaml and dvc.yaml")
    init.add_argument("folder", type=Path, metavar="DIR")
    init.add_argument(
        "--recipe", default="quickstart", metavar="NAME", help=", ".join(recipe_names())
    )
    init.add_argument(
        "--set",
        action="append",
        default=[],
        dest="changes",
        metavar="KEY=VALUE",
        help="change a setting, as in rl.learning_rate=1e-5 (repeatable)",
    )

    run = command("run", "run the stages that are out of date, then register and judge the model")
    how = run.add_mutually_exclusive_group()
    how.add_argument("--until", metavar="STAGE", help="stop after this stage, registering nothing")
    how.add_argument("--from-champion", action="store_true", help=_FROM_CHAMPION)

    command("status", "show the running job, what is out of date, the champion and its verdict")

    _add_operations(command)

    doctor = command("doctor", "check settings, code, prompts, memory and services before a run")
    doctor.add_argument(
        "--gpu-gb", type=float, metavar="N", help="plan for another machine's GPUs of this size"
    )

    stage = command("stage", "run one stage, as dvc.yaml does")
    stage.add_argument("name", metavar="NAME")

    _add_arena(command("arena", "compare methods or settings over seeds"))

    evaluate = command("evaluate", "measure a model on this workspace's test tasks")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL)
    evaluate.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    evaluate.add_argument(
        "--endpoint", metavar="NAME", help="MODEL is hosted at this entry of `endpoints`"
    )
    evaluate.add_argument(
        "--option",
        action="append",
        default=[],
        dest="options",
        metavar="KEY=VALUE",
        help="a field of each request to the endpoint (repeatable)",
    )

    _add_compare(command("compare", "compare two models on the test tasks, task by task"))

    _add_episodes(command("episodes", "list or show the stored episodes"))

    play = command("play", "play this workspace's environment by hand, or watch a model play")
    play.add_argument("--model", help=_MODEL)
    play.add_argument("--split", choices=SPLITS, help="take the task from this list")
    play.add_argument("--task", type=int, default=0, metavar="N", help="the task's index, from 0")
    _add_part(play, "the part to play")

    check = command("check-env", "test an environment, or measure an agent's first episodes")
    check.add_argument("name", nargs="?", metavar="NAME", help="by default, this workspace's")
    check.add_argument("--tasks", type=int, default=8, metavar="N", help="how many tasks to run")
    check.add_argument("--model", help="the model for an agent; by default, the initial one")
    _add_part(check, "check only this part")
    check.add_argument(
        "--show",
        type=int,
        nargs="?",
        const=1,
        metavar="N",
        help="print the text that N episodes would train on, in the model's chat template",
    )

    import_logs = command("import", "turn logged conversations into demonstrations")
    import_logs.add_argument(
        "source", type=Path, metavar="FILE", help="conversations or API calls, in any common layout"
    )
    import_logs.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="a Parquet file"
    )
    import_logs.add_argument(
        "--replies",
        choices=("as_is", "react"),
        default="as_is",
        help='react turns "Thought: ... Action: ..." into tags',
    )
    _add_show(import_logs)
    _add_part(import_logs, "the part whose prompt format --show uses")

    actions = command("data", "get a benchmark's data").add_subparsers(required=True)
    fetch = actions.add_parser("fetch", help="download it from its makers, and track it with DVC")
    fetch.add_argument(
        "name", metavar="NAME", help="geoquery, alfworld, webshop, webshop-full, gsm8k or math"
    )
    fetch.add_argument("--to", type=Path, metavar="DIR", help="by default, data/NAME")
    fetch.add_argument("--mirror", metavar="URL", help="a server with the same files in one folder")
    return parser


def _add_operations(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    schedule = command("schedule", "serve a Prefect deployment that runs the pipeline")
    schedule.add_argument("--cron", required=True, help="when, as in '0 2 * * *'")
    schedule.add_argument("--timezone", default="UTC", metavar="NAME", help="by default, UTC")
    schedule.add_argument("--name", help="of the deployment: by default, registry.name")
    schedule.add_argument("--from-champion", action="store_true", help=_FROM_CHAMPION)

    promote = command("promote", "make a version champion, if it passes the gate")
    promote.add_argument(
        "version", nargs="?", default="challenger", metavar="VERSION", help=_VERSION
    )
    promote.add_argument("--force", action="store_true", help="skip the gate")
    promote.add_argument("--reason", metavar="TEXT", help="why it is forced; kept on the version")

    rollback = command("rollback", "make the previous champion champion again")
    rollback.add_argument("--reason", default="Rolled back by hand.", metavar="TEXT", help="why")

    restore = command("restore", "make a workspace with the data and settings behind a version")
    restore.add_argument("version", metavar="VERSION", help=_VERSION)
    restore.add_argument("folder", type=Path, metavar="DIR")

    serve = command("serve", "answer the OpenAI and Anthropic APIs with the champion")
    serve.epilog = "Flags after -- go to vLLM."
    serve.add_argument("model", nargs="?", metavar="MODEL", help="another version, or a folder")
    serve.add_argument("--host", default="127.0.0.1", help="by default, loopback")
    serve.add_argument("--port", type=int, default=8000, help="by default, 8000")
    serve.add_argument(
        "--follow", type=float, metavar="SECONDS", help="check this often for a new champion"
    )
    serve.add_argument(
        "--engine", choices=("vllm", "local"), help="by default, vLLM if it is installed"
    )
    serve.add_argument("--vllm", metavar="COMMAND", help="by default, sampler.command")
    _add_part(serve, "the part whose reply format to serve")

    ui = command("ui", "open MLflow and Prefect on this workspace")
    for name, port in (("mlflow", 5000), ("prefect", 4200)):
        ui.add_argument(
            f"--{name}-port", type=int, default=port, metavar="N", help=f"by default, {port}"
        )
    ui.add_argument("--no-browser", action="store_false", dest="browser", help="only print them")


def _add_compare(compare: argparse.ArgumentParser) -> None:
    compare.add_argument("a", metavar="A", help=f"a version's number, @ALIAS, {_MODEL}")
    compare.add_argument("b", metavar="B", help="likewise. The gain is that of B over A")
    compare.add_argument(
        "--metric",
        metavar="NAME",
        help="success, score, return or a reward: by default, promotion.metric",
    )
    compare.add_argument("--json", action="store_true", dest="as_json", help="print JSON")


def _add_episodes(episodes: argparse.ArgumentParser) -> None:
    which = episodes.add_mutually_exclusive_group()
    which.add_argument("--model", metavar="base,sft,rl", help="whose test episodes: by default, rl")
    which.add_argument("--iteration", type=int, metavar="N", help="groups that RL trained on")
    episodes.add_argument("--failed", action="store_true", help="only those that did not succeed")
    episodes.add_argument("--task", metavar="ID", help="show this task's episodes in full")
    episodes.add_argument("--type", dest="task_type", metavar="NAME", help="only this task type")
    _add_part(episodes, "only this part")
    episodes.add_argument("--cause", metavar="NAME", help="such as tool_error or reply_limit")
    episodes.add_argument("--search", metavar="TEXT", help="only those that contain this text")
    episodes.add_argument("--images", type=Path, metavar="FOLDER", help="save their pictures here")
    output = episodes.add_mutually_exclusive_group()
    output.add_argument("--show", action="store_true", help="print each episode in full")
    output.add_argument("--json", action="store_true", dest="as_json", help="one object a line")


def _add_part(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument("--part", metavar="NAME", help=f"in a mixture, {summary}")


def _add_show(parser: argparse.ArgumentParser) -> None:
    summary = "print the text of N episodes (by default 1), with the trained tokens marked"
    parser.add_argument(
        "--show", type=int, nargs="?", const=1, default=0, metavar="N", help=summary
    )


def _add_arena(arena: argparse.ArgumentParser) -> None:
    shipped = ", ".join(arena_names())
    arena.add_argument("source", nargs="?", metavar="FILE", help=f"an arena file, or {shipped}")
    arena.add_argument("--methods", metavar="A,B", help="presets, such as sampo,grpo")
    for flag, metavar, summary in (
        ("--vary", "KEY=A,B", "compare values of a setting"),
        ("--set", "KEY=VALUE", "change a setting for every run"),
    ):
        arena.add_argument(
            flag, action="append", default=[], metavar=metavar, help=f"{summary} (repeatable)"
        )
    arena.add_argument("--seeds", metavar="0,1,2", help="each configuration runs once with each")
    arena.add_argument(
        "--baseline", metavar="NAME", help="compare with this configuration (default: the leader)"
    )
    budget = arena.add_mutually_exclusive_group()
    budget.add_argument("--env-steps", type=int, metavar="N", help="a run's budget, in actions")
    budget.add_argument("--iterations", type=int, metavar="N", help="or in iterations")
    arena.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at once")
