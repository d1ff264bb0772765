"""The `trimtab` command. Each command imports what it needs, so that `--help` answers at once."""

import argparse
import io
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from trimtab.episodes import SPLITS
from trimtab.errors import TrimtabError
from trimtab.recipes import arena_names, recipe_names

INTERRUPTED = 130
_MODULES = {"check-env": "check_env", "import": "import_logs", "data": "fetch"}
_MODEL = "a folder, a Hugging Face name, models:/NAME/VERSION or models:/NAME@ALIAS"


def build_parser() -> argparse.ArgumentParser:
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

    run = command("run", "run the stages that are out of date, then register the model")
    run.add_argument("--until", metavar="STAGE", help="stop after this stage, registering nothing")

    doctor = command("doctor", "check settings, data, devices, memory and services before a run")
    doctor.add_argument(
        "--gpu-gb", type=float, metavar="N", help="plan for another machine's GPUs of this size"
    )

    stage = command("stage", "run one stage, as dvc.yaml does")
    stage.add_argument("name", metavar="NAME")

    _add_arena(command("arena", "compare methods or settings over seeds, at one budget"))

    evaluate = command("evaluate", "measure a model on this workspace's test tasks")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL)
    evaluate.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

    play = command("play", "play this workspace's environment by hand, or watch a model play")
    play.add_argument("--model", help=_MODEL)
    play.add_argument("--split", choices=SPLITS, help="take the task from this list")
    play.add_argument("--task", type=int, default=0, metavar="N", help="the task's place, from 0")

    check = command("check-env", "test an environment against the contract")
    check.add_argument("name", nargs="?", metavar="NAME", help="by default, this workspace's")
    check.add_argument("--tasks", type=int, default=8, metavar="N", help="how many tasks to play")

    bring = command("import", "turn logged conversations into demonstrations")
    bring.add_argument("source", type=Path, metavar="FILE", help="OpenAI messages or ShareGPT")
    bring.add_argument("--out", type=Path, required=True, metavar="FILE", help="a Parquet file")
    bring.add_argument(
        "--replies",
        choices=("as_is", "react"),
        default="as_is",
        help='react turns "Thought: ... Action: ..." into tags',
    )

    actions = command("data", "get a benchmark's data").add_subparsers(required=True)
    fetch = actions.add_parser("fetch", help="download it from its makers, and track it with DVC")
    fetch.add_argument(
        "name", metavar="NAME", help="alfworld, webshop, webshop-full, gsm8k or math"
    )
    fetch.add_argument("--to", type=Path, metavar="DIR", help="by default, data/NAME")
    fetch.add_argument("--mirror", metavar="URL", help="a server with the same files in one folder")
    return parser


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
    arena.add_argument("--seeds", metavar="0,1,2", help="each contestant runs once with each")
    budget = arena.add_mutually_exclusive_group()
    budget.add_argument("--env-steps", type=int, metavar="N", help="a run's budget, in actions")
    budget.add_argument("--iterations", type=int, metavar="N", help="or in iterations")
    arena.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at once")


def main(argv: list[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    name = arguments.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may say what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        import_module(f"trimtab_flows.commands.{_MODULES.get(name, name)}").main(**arguments)
    except (TrimtabError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        return INTERRUPTED
    return 0
