"""Shows that a change alters no number: record fixed-seed CPU runs before and after, and compare.

    python benchmarks/reference_runs.py record /tmp/before    # on the old code
    python benchmarks/reference_runs.py record /tmp/after     # on the new code
    python benchmarks/reference_runs.py compare /tmp/before /tmp/after

It uses only the command line, so it runs against any release. A recording takes about two minutes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

SETTINGS = {
    "model": {"name": "scratch", "scratch": {"layers": 2, "width": 64}},
    "env": {"name": "frozenlake", "size": 3},
    "prompt": {"history": 1, "system": "Lake"},
    "rollout": {"max_turns": 4, "max_reply_tokens": 8},
    "tasks": {"train": 256, "validation": 32, "test": 32},
    "collect": {"tasks": 128, "constrained": True, "think_tokens": 0, "temperature": 4},
    "sft": {"learning_rate": 3e-3, "epochs": 6, "batch_rows": 32},
    "compute": {"device": "cpu"},
}
RL = {"iterations": 8, "learning_rate": 1e-3, "groups": 8, "validation": {"every": 2}}
RUNS = {
    "sampo": {"algorithm": "sampo"},
    "starpo_s": {"algorithm": "starpo_s"},
    "two_ranks": {"algorithm": "sampo", "processes": 2},
    # At this rate the policy collapses, so the guard's rollback is compared too.
    "rollback": {"algorithm": "cispo", "learning_rate": 3e-2, "minibatch_rows": 8},
}
WARM_START = ("tasks", "collect", "validate_demos", "sft", "validate_rollouts")


def trimtab(folder: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "trimtab_flows", *arguments]
    subprocess.run(command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def record(folder: Path) -> None:
    folder.mkdir(parents=True)
    changes = [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    trimtab(folder, "init", "workspace", "--recipe=tiny", *changes)
    workspace = folder / "workspace"
    for stage in WARM_START:
        trimtab(workspace, "stage", stage)
    for name, own in RUNS.items():
        params = YAML().load(workspace / "params.yaml")
        params["rl"] = RL | own
        YAML().dump(params, workspace / "params.yaml")
        shutil.rmtree(workspace / ".trimtab/checkpoints", ignore_errors=True)
        trimtab(workspace, "stage", "rl")
        (folder / name).mkdir()
        for output in ("models/rl/model.safetensors", "reports/rl.jsonl"):
            shutil.copy(workspace / output, folder / name)
    shutil.rmtree(workspace)


def records_without_timings(run: Path) -> list[dict[str, Any]]:
    records = map(json.loads, (run / "rl.jsonl").read_text().splitlines())
    return [{k: v for k, v in each.items() if not k.startswith("seconds_")} for each in records]


def compare(before: Path, after: Path) -> bool:
    all_equal = True
    for name in RUNS:
        old, new = before / name, after / name
        equal = {
            "weights": len({(run / "model.safetensors").read_bytes() for run in (old, new)}) == 1,
            "rl.jsonl": records_without_timings(old) == records_without_timings(new),
        }
        verdicts = (f"{what} {'identical' if same else 'DIFFER'}" for what, same in equal.items())
        print(f"{name}: {', '.join(verdicts)}")
        all_equal &= all(equal.values())
    return all_equal


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("record").add_argument("folder", type=Path)
    commands.add_parser("compare").add_argument("folders", type=Path, nargs=2)
    given = parser.parse_args()
    if given.command == "record":
        record(given.folder.absolute())
    else:
        sys.exit(not compare(*given.folders))
