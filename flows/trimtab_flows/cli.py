"""The `trimtab` command. Each command imports what it needs, so that `--help` answers at once."""

import argparse
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from trimtab.episodes import SPLITS
from trimtab.errors import TrimtabError

INTERRUPTED = 130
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
    init.add_argument("--recipe", default="quickstart", metavar="NAME", help="quickstart or tiny")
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

    stage = command("stage", "run one stage, as dvc.yaml does")
    stage.add_argument("name", metavar="NAME")

    evaluate = command("evaluate", "measure a model on this workspace's test tasks")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL)
    evaluate.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

    play = command("play", "play this workspace's environment by hand, or watch a model play")
    play.add_argument("--model", help=_MODEL)
    play.add_argument("--split", choices=SPLITS, help="take the task from this list")
    play.add_argument("--task", type=int, default=0, metavar="N", help="the task's place, from 0")
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    try:
        import_module(f"trimtab_flows.commands.{arguments.pop('command')}").main(**arguments)
    except (TrimtabError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        return INTERRUPTED
    return 0
