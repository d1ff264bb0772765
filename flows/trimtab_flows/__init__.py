"""Trimtab's Prefect flows and command line. `tasks` and `schedule.tick` are public."""
