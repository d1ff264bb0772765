"""Real servers and tools, which the tests start on loopback. `make extras` installs them."""

import os
import secrets
import shlex
import shutil
import subprocess
from contextlib import closing, contextmanager, suppress

import boto3
import httpx
import pytest

from helpers import ROOT
from servers import free_port
from trimtab.utils.processes import ManagedProcess
from workspaces import environment, wait_for

VLLM_PYTHON = ROOT / ".venv/vllm/bin/python"
# Even with --enforce-eager, vLLM would spend seconds compiling its sampler.
VLLM = (
    "env VLLM_CPU_OMP_THREADS_BIND=nobind TORCH_COMPILE_DISABLE=1 "
    "VLLM_ENABLE_V1_MULTIPROCESSING=0 OMP_NUM_THREADS=1 "
    + shlex.join([str(VLLM_PYTHON), "-P", str(ROOT / "tests/vllm_server.py"), "--model"])
)
VLLM_FLAGS = ["--enforce-eager", "--kv-cache-memory-bytes=64M"]
needs_vllm = pytest.mark.skipif(not VLLM_PYTHON.exists(), reason="no vLLM: make extras")


def tool(name):
    path = os.pathsep.join([str(ROOT / ".venv/tools/bin"), environment()["PATH"]])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed: make extras")


@contextmanager
def running(folder, command, is_up, **variables):
    log = folder / f"server-{secrets.token_hex(2)}.log"
    with (
        log.open("wb") as output,
        closing(
            ManagedProcess(list(map(str, command)), environment(**variables), output)
        ) as server,
    ):

        def has_started():
            assert server.exit_code is None, log.read_text()
            with suppress(OSError, httpx.HTTPError):
                return is_up()

        wait_for(has_started, pause=0.3)
        yield server


@contextmanager
def postgres(folder, *databases):
    """Gives `user@host:port`."""
    # PostgreSQL refuses to run as root.
    user = ["unshare", "--user", "--map-user=1000"] if os.geteuid() == 0 else []
    data, port = folder / "postgres", free_port()
    first = [tool("initdb"), data, "--username=trimtab", "--auth=trust", "--no-sync", "-EUTF8"]
    subprocess.run([*user, *first], check=True, capture_output=True)
    address = ["--host=127.0.0.1", f"--port={port}", "--username=trimtab"]
    command = [*user, tool("postgres"), "-D", data, "-h127.0.0.1", f"-p{port}", "-k", "", "-F"]
    with running(
        folder, command, lambda: not subprocess.call([tool("pg_isready"), "-q", *address])
    ):
        for name in databases:
            subprocess.run([tool("createdb"), *address, name], check=True)
        yield f"trimtab@127.0.0.1:{port}"


@contextmanager
def s3(folder, *buckets):
    """Gives the variables that lead a client to it."""
    keys = {"AWS_ACCESS_KEY_ID": "trimtab", "AWS_SECRET_ACCESS_KEY": secrets.token_hex()}
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    (data := folder / "s3").mkdir()
    command = [tool("weed"), f"-logdir={data}", "server", f"-dir={data}", "-s3"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=64"]
    command += ["-volume.preStopSeconds=0", *(f"-{name}={port}" for name, port in ports.items())]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with running(folder, command, lambda: httpx.get(f"{url}/healthz").is_success, **keys):
        client = boto3.client("s3", "us-east-1", None, False, None, url, *keys.values())
        for name in buckets:
            client.create_bucket(Bucket=name)
        addresses = dict.fromkeys(("AWS_ENDPOINT_URL", "MLFLOW_S3_ENDPOINT_URL"), url)
        yield keys | addresses | {"AWS_DEFAULT_REGION": "us-east-1", **NO_METADATA}


NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}


@contextmanager
def mlflow(folder, database, artifacts, port=None, **variables):
    url = f"http://127.0.0.1:{(port := port or free_port())}"
    command = ["mlflow", "server", "--workers=1", "--host=127.0.0.1", f"--port={port}"]
    command += [f"--backend-store-uri={database}", f"--artifacts-destination={artifacts}"]
    variables["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    with running(folder, command, lambda: httpx.get(f"{url}/health").is_success, **variables):
        yield url


@contextmanager
def prefect(folder, database):
    url = f"http://127.0.0.1:{(port := free_port())}/api"
    command = ["prefect", "server", "start", "--analytics-off", "--no-ui", "--host=127.0.0.1"]
    variables = {"PREFECT_HOME": str(folder), "PREFECT_SERVER_DATABASE_CONNECTION_URL": database}
    with running(
        folder,
        [*command, f"--port={port}"],
        lambda: httpx.get(f"{url}/health").is_success,
        **variables,
    ):
        yield url


class Prefect:
    """What a user sees and does on Prefect's pages."""

    def __init__(self, api):
        from prefect.client.base import PrefectHttpxSyncClient

        # It tries again when the server answers that its database is busy.
        self._http = PrefectHttpxSyncClient(base_url=api, timeout=60)

    def post(self, path, **body):
        return self._http.post(path, json=body).json()

    def deployment(self):
        wait_for(lambda: self.post("/deployments/filter"), pause=0.5)
        return self.post("/deployments/filter")[0]

    def unschedule(self):
        deployment = self.deployment()
        for schedule in deployment["schedules"]:
            path = f"/deployments/{deployment['id']}/schedules/{schedule['id']}"
            self._http.delete(path)

    def runs(self, *types):
        return self.post("/flow_runs/filter", flow_runs={"state": {"type": {"any_": types}}})

    def trigger(self):
        path = f"/deployments/{self.deployment()['id']}/create_flow_run"
        return self.post(path, state={"type": "SCHEDULED"})["id"]

    def cancel(self, run):
        self.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"})

    def outcome(self, run):
        """The name of the state in which it ends."""

        def state():
            return self._http.get(f"/flow_runs/{run}").json()["state"]

        ended = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
        wait_for(lambda: state()["type"] in ended, seconds=600, pause=0.5)
        return state()["name"]

    def tasks(self, run):
        found = self.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}})
        return {task["name"]: task["state"] for task in found}
