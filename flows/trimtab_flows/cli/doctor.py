"""`trimtab doctor`."""

import os

from trimtab.errors import SettingsError, TrimtabError
from trimtab.settings import Settings, load_settings
from trimtab.stages.context import Context
from trimtab.workspace import Workspace
from trimtab_flows.launch import Job
from trimtab_flows.prefect_server import check_server


def main(gpu_gb: float | None) -> None:
    if gpu_gb is not None and not 0 < gpu_gb < float("inf"):
        raise SettingsError("--gpu-gb should be a GPU's memory, such as 80.")
    workspace = Workspace.current()
    settings = load_settings(workspace.params)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    from trimtab.doctor import NEEDS, Doctor

    # Retries would only delay the news that an endpoint is down.
    once = {
        name: each.model_copy(update={"retries": 0}) for name, each in settings.endpoints.items()
    }
    context = Context("rl", workspace, settings.model_copy(update={"endpoints": once}))
    checks = Doctor(context, gpu_gb and gpu_gb * 1e9).checks() | {"Prefect": _check_prefect}
    if settings.launch.sft or settings.launch.rl:
        checks["launch"] = lambda: _check_launchers(settings)
    passed, failed = set[str](), list[str]()
    with context.build:
        for name, check in checks.items():
            if missing := [each for each in NEEDS.get(name, ()) if each not in passed]:
                print(f"{'-':7}{name}: not checked, since it needs {' and '.join(missing)}")
                continue
            try:
                print(f"{'ok':7}{name}: {check()}", flush=True)
                passed.add(name)
            except (TrimtabError, OSError) as error:
                print(f"{'FAILED':7}{name}: {error}", flush=True)
                failed.append(name)
    if failed:
        raise TrimtabError(f"A run would fail on: {', '.join(failed)}.")


def _check_prefect() -> str:
    if not (url := os.environ.get("PREFECT_API_URL")):
        return "embedded"
    check_server(url)
    return "it answers"


def _check_launchers(settings: Settings) -> str:
    jobs = filter(None, (Job.for_stage(stage, settings) for stage in ("sft", "rl")))
    return ", ".join(f"{job.stage} by {job.launcher[0]}" for job in jobs if job.launcher)
