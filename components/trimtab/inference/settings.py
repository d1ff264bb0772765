"""The settings that choose the sampler and configure its vLLM servers."""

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
    """The URLs of vLLM servers that you run. If there are none, each stage starts its own."""
    command: Command = "vllm serve"
    """The command that starts a server. The model's folder and the flags are appended."""
    arguments: tuple[str, ...] = ()
    """Extra flags for that command. They override Trimtab's own."""
    gpus: tuple[NonNegativeInt, ...] = Field(default=(0,), min_length=1)
    """The GPUs that get one server each. The trainer's processes use the GPUs from 0 upwards."""
    sleep: bool | None = None
    """Free the servers' GPU memory during updates. On by default if they share a trainer's GPU."""
    sync: Literal["reload", "transfer"] = "reload"
    """How servers get new weights: through a folder, or GPU to GPU if Trimtab starts them."""
    folder: Path | None = None
    """Where weights are written, by default `.trimtab`. The servers must see the same path."""
    max_gap: PositiveFloat | None = None
    """A probe's largest log-probability error. If neither limit is set, 0.001 in fp32."""
    max_mean_gap: PositiveFloat | None = None
    """A probe's mean log-probability error. If neither limit is set, 0.1 in bf16."""
    concurrency: PositiveInt = 128
    """The most requests in flight for each batch of episodes, from each process."""
    timeout: PositiveFloat = 600.0
    """The seconds that a server may take to start or to answer."""

    @property
    def starts_servers(self) -> bool:
        """Whether Trimtab starts vLLM servers itself."""
        return self.engine == "vllm" and not self.servers

    def shares_gpu(self, processes: int) -> bool:
        """Says whether the servers must sleep while a trainer with this many processes updates."""
        if self.sleep is not None:
            return self.sleep
        return self.starts_servers and min(self.gpus) < processes

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if len(set(self.gpus)) < len(self.gpus) or len(set(self.servers)) < len(self.servers):
            raise ValueError("'gpus' and 'servers' must not list an entry twice")
        fields = type(self).model_fields
        changed = [key for key, field in fields.items() if getattr(self, key) != field.default]
        if self.engine == "local" and "servers" in changed:
            raise ValueError("'servers' needs 'engine: vllm'")
        for key in ("command", "arguments", "gpus", "sync"):
            if self.servers and key in changed:
                raise ValueError(f"'{key}' is for servers that Trimtab starts, and not 'servers'")
        return self
