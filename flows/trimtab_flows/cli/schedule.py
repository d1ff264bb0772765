"""`trimtab schedule`."""

from contextlib import suppress
from zoneinfo import available_timezones

from trimtab.errors import BusyError, SettingsError
from trimtab.settings import load_settings
from trimtab.utils.locks import hold_lock
from trimtab.workspace import Workspace
from trimtab_flows.prefect_server import prefect_api
from trimtab_flows.processes import lead_schedule, own, stop_on_signals


def main(cron: str, timezone: str, name: str | None, from_champion: bool) -> None:
    workspace = Workspace.current()
    name = name or load_settings(workspace.params).registry.name
    if timezone not in available_timezones():
        raise SettingsError(f"--timezone should be a name like Europe/Paris, not '{timezone}'.")
    stop_on_signals()
    lead_schedule()
    with (
        hold_lock(workspace.state / "schedule.lock", "This workspace's schedule"),
        prefect_api(workspace, "schedule"),
    ):
        # Prefect reads its address when it is imported.
        from prefect.schedules import Cron

        from trimtab_flows.flow_runs import close_crashed_run
        from trimtab_flows.schedule import tick
        from trimtab_flows.status import settle_tracking

        try:
            schedule = Cron(cron, timezone=timezone)
        except ValueError as error:
            raise SettingsError(f"--cron takes five fields, like '0 2 * * *'. {error}") from error
        with suppress(BusyError), own(workspace):
            close_crashed_run(workspace)
            settle_tracking(workspace)
        print(f"Serving {tick.name}/{name} at '{cron}' ({timezone}). Ctrl-C stops it.", flush=True)
        tick.serve(
            name,
            schedule=schedule,
            parameters={"root": str(workspace.root), "from_champion": from_champion},
            limit=2,  # The second finds the workspace busy and ends, so ticks never queue up.
            print_starting_message=False,
        )
