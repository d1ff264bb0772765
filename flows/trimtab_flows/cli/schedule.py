"""`trimtab schedule`."""

import os
import signal
from contextlib import suppress
from zoneinfo import available_timezones

from trimtab.errors import BusyError, SettingsError
from trimtab.settings import load_settings
from trimtab.utils.locks import hold_lock
from trimtab.utils.processes import interrupt_on_signals
from trimtab.workspace import Workspace
from trimtab_flows.locking import lock_workspace
from trimtab_flows.prefect_server import prefect_api


def main(cron: str, timezone: str, name: str | None, from_champion: bool) -> None:
    workspace = Workspace.current()
    name = name or load_settings(workspace.params).registry.name
    if timezone not in available_timezones():
        raise SettingsError(f"--timezone should be a name like Europe/Paris, not '{timezone}'.")
    interrupt_on_signals()
    is_embedded = not os.environ.get("PREFECT_API_URL")
    with (
        hold_lock(workspace.state / "schedule.lock", "This workspace's schedule"),
        prefect_api(workspace, "schedule"),
    ):
        # Prefect reads its address when it is imported.
        from prefect.schedules import Cron

        from trimtab_flows.pipeline import close_crashed_run
        from trimtab_flows.schedule import SCHEDULE_PID, SCHEDULE_ROOT, tick
        from trimtab_flows.status import flush_tracking

        try:
            schedule = Cron(cron, timezone=timezone)
        except ValueError as error:
            raise SettingsError(f"--cron takes five fields, like '0 2 * * *'. {error}") from error
        with suppress(BusyError), lock_workspace(workspace):
            close_crashed_run(workspace)
            flush_tracking(workspace)
        print(f"Serving {tick.name}/{name} at '{cron}' ({timezone}). Ctrl-C stops it.", flush=True)
        os.environ[SCHEDULE_PID] = str(os.getpid())
        if is_embedded:
            os.environ[SCHEDULE_ROOT] = str(workspace.root)
        # asyncio cancels its tasks in good order only under Python's own handler.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tick.serve(
            name,
            schedule=schedule,
            parameters={"root": str(workspace.root), "from_champion": from_champion},
            limit=2,  # The second finds the workspace busy and ends, so ticks never queue up.
            print_starting_message=False,
        )
    print("Stopped. The same command serves it again, and its next tick resumes any run.")
