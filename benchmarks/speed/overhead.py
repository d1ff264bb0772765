"""Measures the pipeline's overhead in a `quickstart` run, and the time of an idle run."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

_TRIMTAB = Path(sysconfig.get_path("scripts"), "trimtab")
_WATCHER = Path(__file__).with_name("watched")


def measure(changes: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = Path(scratch, "quickstart"), Path(scratch, "work.jsonl")
        variables = os.environ | {"WORK_LOG": str(log), "PYTHONPATH": str(_WATCHER)}

        def seconds(*words: str, cwd: Path = folder) -> float:
            started = time.perf_counter()
            subprocess.run(
                [_TRIMTAB, *words], cwd=cwd, env=variables, stdout=sys.stderr, check=True
            )
            return time.perf_counter() - started

        seconds("init", folder.name, *(f"--set={each}" for each in changes), cwd=folder.parent)
        log.unlink()
        total = seconds("run")
        parts = list(map(json.loads, log.read_text().splitlines()))
        return {
            "seconds": total,
            "share": 1 - sum(part.get("work", 0) for part in parts) / total,
            "parts": parts,
            "idle_seconds": median(seconds("run") for _ in range(3)),
            "evaluation": json.loads((folder / "reports/evaluation.json").read_text()),
        }
