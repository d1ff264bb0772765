"""Defines the sandbox interface, and implements it for a SandboxFusion server."""

from dataclasses import dataclass
from typing import Protocol

from trimtab.errors import EpisodeError
from trimtab.utils.settings import Endpoint


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_mb: int


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    timed_out: bool = False


class Sandbox(Protocol):
    def run(self, code: str) -> Result:
        """Runs a script. A failing script gives a Result, and a failing sandbox an EpisodeError."""


@dataclass(frozen=True)
class SandboxFusion:
    """Runs each script on a SandboxFusion server."""

    endpoint: Endpoint
    limits: Limits

    def run(self, code: str) -> Result:
        from trimtab.utils.http import Client

        request = {
            "code": code,
            "language": "python",
            "run_timeout": self.limits.seconds,
            "memory_limit_MB": self.limits.memory_mb,
        }
        client = Client("sandbox", self.endpoint)
        path = "" if self.endpoint.url.endswith("/run_code") else "/run_code"
        match response := client.post(path, request):
            case {
                "status": "Success" | "Failed",
                "run_result": {"status": "Finished" | "TimeLimitExceeded" as status} as run,
            }:
                stdout, stderr = (run.get(name) or "" for name in ("stdout", "stderr"))
                return Result(stdout, stderr, timed_out=status == "TimeLimitExceeded")
        raise EpisodeError(f"the sandbox failed: {client.redact(str(response))[:200]}")
