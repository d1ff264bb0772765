"""The settings for episode limits, environment workers, demonstrations and rewards."""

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

from trimtab.utils.callables import Reference
from trimtab.utils.settings import Section, Share


class RolloutSettings(Section):
    max_turns: PositiveInt = 15
    """An episode is cut after this many turns. For an agent, the default is 30."""
    max_actions: PositiveInt | None = None
    """An episode is cut after this many actions or tool calls."""
    max_prompt_tokens: PositiveInt = 1024
    """A longer prompt is never cut, and ends the episode. For an agent, the default is 4096."""
    max_reply_tokens: PositiveInt = 512
    """A reply is cut after this many tokens."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature of training rollouts and their log-probabilities."""
    max_error_share: Share = 0.1
    """Stop if more than this share of a batch of episodes ends in an error."""

    @property
    def max_total_tokens(self) -> int:
        """The most tokens that a prompt and its reply can have."""
        return self.max_prompt_tokens + self.max_reply_tokens


class WorkerSettings(Section):
    enabled: bool = True
    """If false, environments run in the stage's own process, without limits, for debugging."""
    episodes: int = Field(default=256, ge=1, le=900)
    """How many episodes run at once, each in its own process. For an agent, the default is 64."""
    calls: PositiveInt = 16
    """How many of them may be resetting or stepping at once."""
    timeout: PositiveFloat = 120.0
    """The seconds that a reset, a turn or the reward functions may take."""
    memory_mb: PositiveInt = 2048
    """How many megabytes an episode's process may grow by."""
    patience: NonNegativeFloat | None = 1.0
    """The seconds that a batch waits for a slow environment. With null it always waits."""


class TeacherSettings(Section):
    model: str = Field(min_length=1)
    """The model's name at the endpoint."""
    endpoint: str = "teacher"
    """The name of the model's entry in `endpoints`."""
    options: dict[str, Any] = Field(default={})
    """Extra fields for each request, such as `max_tokens`. A null leaves a field out."""


class CollectSettings(Section):
    source: Literal["policy", "expert", "teacher", "logs", "none"] = "policy"
    """Where demonstrations come from. With `none`, SFT is skipped and RL trains `model.name`."""
    teacher: TeacherSettings | None = None
    logs: Path | None = None
    """A file of conversations, or the output of `trimtab import`."""
    replies: Literal["as_is", "react"] = "as_is"
    """`react` turns the "Thought: … Action: …" replies of logs or a teacher into tags."""
    tasks: PositiveInt = 256
    """How many training tasks to collect demonstrations for."""
    attempts: PositiveInt = 4
    """How many episodes to run for each task."""
    temperature: PositiveFloat = 1.0
    """The policy's or teacher's sampling temperature."""
    constrained: bool = False
    """Constrain sampling to the reply format and the admissible actions."""
    think_tokens: NonNegativeInt = 32
    """How many tokens of reasoning a constrained reply may have."""
    require_success: bool = True
    """Keep only episodes that succeeded."""
    min_score: float | None = None
    """Keep only episodes that scored at least this."""
    min_valid_share: Share = 0.5
    """Keep only episodes with at least this share of valid turns. SFT uses only those turns."""

    @model_validator(mode="after")
    def _keys_fit_the_source(self) -> Self:
        for source in ("teacher", "logs"):
            if (self.source == source) != (getattr(self, source) is not None):
                raise ValueError(f"'source: {source}' and the key '{source}' go together")
        if self.replies != "as_is" and self.source not in ("teacher", "logs"):
            raise ValueError("'replies' is for the sources 'teacher' and 'logs'")
        return self


class JudgeSettings(Section):
    model: str = Field(min_length=1)
    """The model's name at the endpoint."""
    prompt: str = Field(min_length=1)
    """What to judge. The request for a score from 0 to 10 is added."""
    endpoint: str = "judge"
    """The name of the model's entry in `endpoints`."""
    task_fields: tuple[str, ...] = ()
    """The fields of the task to show the judge, such as a reference answer."""
    temperature: NonNegativeFloat | None = 0.0
    """The judge's sampling temperature. Use null for a model that accepts none."""


class RewardSettings(Section):
    weight: float = 1.0
    """The factor that the reward is multiplied by. With 0 it is only logged."""
    function: Reference | None = None
    """`file.py:name` or `package.module:name`, called with the task and the turn or episode."""
    judge: JudgeSettings | None = None
    per: Literal["episode", "turn"] = "episode"
    """Whether the function or judge scores the whole episode or each turn."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.function and self.judge:
            raise ValueError("give 'function' or 'judge', not both")
        if self.per == "turn" and not (self.function or self.judge):
            raise ValueError("'per' needs a 'function' or a 'judge'")
        return self
