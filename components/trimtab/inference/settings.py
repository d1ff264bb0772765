"""Which sampler is used, and how its vLLM servers are run."""

from pathlib import Path
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trimtab.utils.settings import Command, Section, Url


class SamplerSettings(Section):
    engine: Literal["local", "vllm"] = "local"
    """`local` samples in the stage's own processes."""
    servers: tuple[Url, ...] = ()
    """The addresses of vLLM servers that you run. With none, each stage starts its own."""
    command: Command = "vllm serve"
    """Starts one. The model's folder and the flags follow it."""
    arguments: tuple[str, ...] = ()
    """Further flags for it, which take the place of Trimtab's own."""
    gpus: tuple[NonNegativeInt, ...] = Field(default=(0,), min_length=1)
    """One server starts on each. The trainer's processes take the GPUs from 0 upwards."""
    sleep: bool | None = None
    """Free the servers' GPU memory during updates. By default, if they start on a trainer's GPU."""
    sync: Literal["reload", "transfer"] = "reload"
    """How weights arrive: through a folder, or from GPU to GPU for servers that Trimtab starts."""
    folder: Path | None = None
    """Where that folder goes: by default `.trimtab`. The servers must see it under this path."""
    max_gap: PositiveFloat | None = None
    """How far a probed log-probability may be off: by default 0.001 in fp32, and 0.5 in bf16."""
    concurrency: PositiveInt = 128
    """Requests in flight for each batch of episodes, from each process."""
    timeout: PositiveFloat = 600.0
    """Seconds that a server may take to start, or to answer."""

    @property
    def starts_servers(self) -> bool:
        return self.engine == "vllm" and not self.servers

    def shares_gpu(self, processes: int) -> bool:
        if self.sleep is not None:
            return self.sleep
        return self.starts_servers and min(self.gpus) < processes

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if len(set(self.gpus)) < len(self.gpus) or len(set(self.servers)) < len(self.servers):
            raise ValueError("'gpus' and 'servers' name each only once")
        fields = type(self).model_fields
        changed = [key for key, field in fields.items() if getattr(self, key) != field.default]
        if self.engine == "local" and "servers" in changed:
            raise ValueError("'servers' needs 'engine: vllm'")
        for key in ("command", "arguments", "gpus", "sync"):
            if self.servers and key in changed:
                raise ValueError(f"'{key}' is for servers that Trimtab starts, and not 'servers'")
        return self
