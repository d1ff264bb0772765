"""Reads the sizes of the model that a run trains from its configuration, without its weights."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from transformers import AutoConfig, PretrainedConfig

from trimtab.build import Builder
from trimtab.errors import SettingsError
from trimtab.models.settings import LoraSettings
from trimtab.training.memory import Shape

Stage = Literal["sft", "rl"]


@dataclass(frozen=True)
class ModelShapes:
    """Gives the model's shape in each training stage, with that stage's LoRA adapters."""

    build: Builder
    _shapes: dict[LoraSettings | None, Shape] = field(default_factory=dict)

    @cached_property
    def config(self) -> PretrainedConfig:
        source, revision = self.build.locate_initial_model()
        if source is None:
            return self.build.base_policy().model.config
        try:
            config: PretrainedConfig = AutoConfig.from_pretrained(source, revision=revision)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise SettingsError(f"Cannot read the configuration of {source}: {cause}") from error
        return config

    def of(self, stage: Stage) -> Shape:
        """Raises a SettingsError if the stage's `lora.targets` do not fit the model."""
        lora, config = getattr(self.build.settings, stage).lora, self.config
        if lora not in self._shapes:
            try:
                self._shapes[lora] = Shape.of(config, lora, self.build.settings.model.trains_tower)
            except SettingsError as error:
                raise SettingsError(f"{stage}.{error}") from error
        return self._shapes[lora]
