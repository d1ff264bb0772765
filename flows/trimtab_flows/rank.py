"""One process of a training job."""

import os
import sys
import traceback
from contextlib import nullcontext
from typing import NoReturn

from trimtab.errors import SettingsError
from trimtab.reporting import SILENT
from trimtab.settings import Settings, load_settings
from trimtab.stages.runner import run_stage
from trimtab.workspace import Workspace
from trimtab_flows.failures import noting_failure
from trimtab_flows.jobs import RENDEZVOUS, SUPERVISED
from trimtab_flows.processes import stop_on_signals
from trimtab_flows.terminal import TerminalReporter


def take_part(stage: str, workspace: Workspace) -> NoReturn:
    """Never unwinds the interpreter, whose threads may be waiting for ranks that are gone."""
    stop_on_signals()
    rank, code = int(os.environ["RANK"]), 1
    try:
        with noting_failure(workspace, rank):
            code = 0 if _work(stage, workspace) else 1
    except SystemExit as end:
        if SUPERVISED not in os.environ:
            print(f"Error: {str(end.__cause__) or 'Interrupted.'}", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _work(stage: str, workspace: Workspace) -> bool:
    """False if another rank died, which is for that one or the supervisor to explain."""
    settings = load_settings(workspace.params)
    _check_layout(stage, settings)
    from trimtab.policy.model import choose_device
    from trimtab.training.distributed import Lifeline, join

    ranks = join(choose_device(settings.compute), os.environ.get(RENDEZVOUS))
    lifeline = Lifeline()
    try:
        with TerminalReporter() if ranks.is_leader else nullcontext(SILENT) as reporter:
            run_stage(stage, workspace, reporter, ranks)
        ranks.gather(None)
    except RuntimeError:
        if not lifeline.is_cut.wait(2):
            raise
        if SUPERVISED not in os.environ:
            print("Error: Another process of the job ended.", file=sys.stderr)
        return False
    return True


def _check_layout(stage: str, settings: Settings) -> None:
    size = int(os.environ["WORLD_SIZE"])
    if size > 1 and getattr(settings, stage).engine == "torch":
        raise SettingsError(f"{stage}.engine: torch is one process. Use deepspeed.")
    spans_machines = size > int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if stage == "rl" and settings.sampler.starts_servers and spans_machines:
        raise SettingsError(
            "The vLLM servers that Trimtab starts listen on loopback, which other machines cannot "
            "reach. Run your own, and list them in sampler.servers."
        )
