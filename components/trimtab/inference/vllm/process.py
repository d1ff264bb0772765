"""Starts and stops a vLLM server process."""

import os
import re
import shlex
import shutil
import socket
import sys
import time
from pathlib import Path

from trimtab.errors import SettingsError, TransientError
from trimtab.inference.settings import SamplerSettings
from trimtab.inference.vllm.client import VllmClient
from trimtab.utils.processes import ManagedProcess

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

# The server must not join the trainer's process group, or import from its Python path.
_NOT_INHERITED = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "PYTHONPATH")


def server_command(settings: SamplerSettings) -> list[str]:
    """Splits `sampler.command` into arguments, and resolves its program to a path."""
    program, *arguments = shlex.split(settings.command)
    # `make install-gpu` links vLLM into Trimtab's environment, which need not be activated.
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if not (found := shutil.which(Path(program).expanduser(), path=path)):
        raise SettingsError(
            f"sampler.command: there is no program '{program}'. Install vLLM in an environment of "
            "its own (make install-gpu), and give the path, as in `/opt/vllm/bin/vllm serve`."
        )
    return [found, *arguments]


class VllmProcess:
    """Runs one vLLM server on one GPU and a free loopback port, with its output in `log`."""

    def __init__(
        self, settings: SamplerSettings, model: Path, flags: list[str], gpu: int, log: Path
    ) -> None:
        self._timeout, self._log = settings.timeout, log
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [
            *server_command(settings),
            str(model),
            *("--served-model-name=policy", "--host=127.0.0.1", f"--port={port}"),
            *("--generation-config=vllm", "--logprobs-mode=processed_logprobs"),
            "--enable-prefix-caching",
            *flags,
            *settings.arguments,
        ]
        environment = _environment(settings, gpu, "--dtype=float32" in flags)
        with log.open("wb") as output:
            self._process = ManagedProcess(command, environment, output)
        self.client = VllmClient(f"http://127.0.0.1:{port}", settings.timeout, f" See {log}.")

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + self._timeout
        while not self.client.is_up():
            if self._process.exit_code is not None:
                cause = first_error(self._log.read_text(errors="replace"))
                raise SettingsError(f"vLLM ended as it started. {cause} See {self._log}.")
            if time.monotonic() > deadline:
                raise TransientError(
                    f"vLLM was not up in {self._timeout:g} s (sampler.timeout). See {self._log}."
                )
            time.sleep(0.2)

    def close(self) -> None:
        self.client.close()
        self._process.close()


def first_error(log: str) -> str:
    """Returns the first error in a server's log. Warnings may quote errors that did no harm."""
    lines = (line for line in log.splitlines() if " WARNING " not in line)
    found = (re.search(r"\w*error: .*", line, re.IGNORECASE) for line in lines)
    return next((each[0][:300] for each in found if each), "")


def server_environment() -> dict[str, str]:
    """Returns the environment variables for a server: no telemetry, and loopback only."""
    return {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)} | _ENVIRONMENT


def _environment(settings: SamplerSettings, gpu: int, is_fp32: bool) -> dict[str, str]:
    # On a GPU, fp32 attention runs in Triton, whose default of TF32 would fail the probe.
    inherited = {"TRITON_F32_DEFAULT": "ieee"} if is_fp32 else {}
    inherited |= server_environment() | {"VLLM_SERVER_DEV_MODE": "1"}
    visible = [each for each in inherited.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
    overrides = {"CUDA_VISIBLE_DEVICES": visible[gpu] if gpu < len(visible) else str(gpu)}
    if settings.sync == "transfer":
        overrides["VLLM_ALLOW_INSECURE_SERIALIZATION"] = (
            "1"  # The CUDA IPC handles are sent as pickles.
        )
    return inherited | overrides
