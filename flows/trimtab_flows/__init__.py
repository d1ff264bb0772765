"""The Prefect flow and the command line. Nothing in here is public API."""
