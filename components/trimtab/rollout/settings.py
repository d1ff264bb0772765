"""The limits of an episode, where it runs, and how demonstrations are collected."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trimtab.endpoints.settings import Url
from trimtab.section import Command, Section, Share


class RolloutSettings(Section):
    max_turns: PositiveInt = 15
    """An episode is cut after this many turns."""
    max_actions: PositiveInt | None = None
    """An episode is cut after this many actions or tool calls."""
    max_prompt_tokens: PositiveInt = 1024
    """A longer prompt ends the episode. Prompts are never cut."""
    max_reply_tokens: PositiveInt = 512
    """A reply is cut after this many tokens."""
    temperature: PositiveFloat = 1.0
    """For training rollouts and their log-probabilities."""
    max_error_share: Share = 0.1
    """Stop if more than this share of a batch of episodes ends in an error."""

    @property
    def longest(self) -> int:
        """The most tokens that a prompt and its reply can have."""
        return self.max_prompt_tokens + self.max_reply_tokens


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


class WorkerSettings(Section):
    enabled: bool = True
    """False runs environments in the stage's own process, without limits, as for a debugger."""
    episodes: int = Field(default=256, ge=1, le=900)
    """Episodes under way at once, each in a process of its own."""
    calls: PositiveInt = 16
    """How many of them may be resetting or stepping at once."""
    timeout: PositiveFloat = 120.0
    """Seconds that a reset, a turn or the reward functions may take."""
    memory_mb: PositiveInt = 2048
    """How much an episode's process may grow."""
    patience: NonNegativeFloat | None = 1.0
    """Seconds after which the model goes on without a slow episode. Null waits: strict lockstep."""


class TeacherSettings(Section):
    model: str = Field(min_length=1)
    """The model's name at the endpoint."""
    endpoint: str = "teacher"
    """Its entry in `endpoints`."""
    options: dict[str, Any] = Field(default={})
    """Further fields of each request, such as `max_tokens`. A null leaves a field out."""


class CollectSettings(Section):
    source: Literal["policy", "expert", "teacher", "logs", "none"] = "policy"
    """Who plays. With `none` nothing is cloned, and RL starts from `model.name` as it is."""
    teacher: TeacherSettings | None = None
    logs: Path | None = None
    """A file of conversations, or what `trimtab import` made of one."""
    replies: Literal["as_is", "react"] = "as_is"
    """`react` turns the "Thought: … Action: …" replies of logs or a teacher into tags."""
    tasks: PositiveInt = 256
    """How many training tasks to play."""
    attempts: PositiveInt = 4
    """Episodes per task."""
    temperature: PositiveFloat = 1.0
    """The policy's or teacher's sampling temperature."""
    constrained: bool = False
    """Hold the policy to the reply format and the admissible actions."""
    think_tokens: NonNegativeInt = 32
    """How long a constrained policy may reason."""
    require_success: bool = True
    """Keep only episodes that succeeded."""
    min_score: float | None = None
    """Keep only episodes that scored at least this."""
    min_valid_share: Share = 0.5
    """Keep only episodes with at least this share of valid turns. Only those turns are cloned."""

    @model_validator(mode="after")
    def _keys_fit_the_source(self) -> Self:
        for source in ("teacher", "logs"):
            if (self.source == source) != (getattr(self, source) is not None):
                raise ValueError(f"'source: {source}' and the key '{source}' go together")
        if self.replies != "as_is" and self.source not in ("teacher", "logs"):
            raise ValueError("'replies' is for the sources 'teacher' and 'logs'")
        return self
