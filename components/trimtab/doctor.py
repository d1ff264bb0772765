"""The checks of `trimtab doctor`, which find before a run what would make it fail."""

import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import psutil
import torch
from transformers import AutoConfig, PretrainedConfig

from trimtab.errors import SettingsError
from trimtab.inference.vllm.client import VllmClient
from trimtab.inference.vllm.pool import MEMORY_SHARE, check_length
from trimtab.inference.vllm.process import server_command
from trimtab.models.devices import choose_device
from trimtab.models.logprobs import MEMORY_ADVICE
from trimtab.models.settings import SCRATCH, ComputeSettings
from trimtab.registry.sources import locate_model
from trimtab.rollout.actors import check_context
from trimtab.settings import Settings
from trimtab.stages.context import Context
from trimtab.stages.fingerprint import check_data, check_that_dvc_can_read
from trimtab.tracking.store import open_store
from trimtab.training.memory import Estimate, Shape, estimate
from trimtab.training.settings import OptimizerSettings

Stage = Literal["sft", "rl"]
_GB = 1e9
_SECONDS_TO_ANSWER = 10


@dataclass(frozen=True)
class Doctor:
    """Checks a workspace's settings against this machine."""

    context: Context
    gpu_bytes: float | None = None
    """If set, the checks assume GPUs of this size instead of this machine's devices."""

    def checks(self) -> dict[str, Callable[[], str]]:
        """Returns the checks by name. Each returns a note, or raises a `TrimtabError`."""
        stages: list[Stage] = ["rl"] if self._settings.cloning.source == "none" else ["sft", "rl"]
        return {
            "settings": self._check_settings,
            "data": self._check_data,
            "model": self._check_model,
            "devices": self._check_devices,
            **{f"{stage} memory": partial(self._check_memory, stage) for stage in stages},
            "disk": self._check_disk,
            "sampler": self._check_sampler,
            "MLflow": self._check_mlflow,
        }

    @property
    def _settings(self) -> Settings:
        return self.context.settings

    @cached_property
    def _config(self) -> PretrainedConfig:
        model = self._settings.model
        if model.name == SCRATCH:
            return self.context.build.base_policy().model.config
        source = locate_model(model.name, self.context.workspace.state, model.revision)
        try:
            config: PretrainedConfig = AutoConfig.from_pretrained(source, revision=model.revision)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise SettingsError(f"Cannot read the configuration of {source}: {cause}") from error
        return config

    def _check_settings(self) -> str:
        check_that_dvc_can_read(self.context)
        return f"{self._settings.rl.algorithm} on {self._settings.env.name}"

    def _check_data(self) -> str:
        check_data(self.context)
        return "the environment has tasks, and its code and files load"

    def _check_model(self) -> str:
        check_context(self._config, self._settings.rollout)
        parameters = Shape.of(self._config, None).parameters
        for name, stage in (("sft", self._settings.sft), ("rl", self._settings.rl)):
            try:
                Shape.of(self._config, stage.lora)
            except SettingsError as error:
                raise SettingsError(f"{name}.{error}") from error
        return f"{self._config.get_text_config().model_type}, {parameters:,} parameters"

    def _check_devices(self) -> str:
        settings = self._settings
        needed = max(settings.sft.processes, settings.rl.processes)
        if settings.sampler.starts_servers:
            needed = max(needed, max(settings.sampler.gpus) + 1)
        if self.gpu_bytes:
            return f"these settings take {needed} of a machine's GPUs"
        if choose_device(settings.compute).type == "cpu":
            return f"no GPU, {psutil.cpu_count()} CPU cores"
        if needed > (count := torch.cuda.device_count()):
            raise SettingsError(f"These settings take {needed} GPUs, and PyTorch finds {count}.")
        if settings.compute.precision == "bf16" and not torch.cuda.is_bf16_supported():
            raise SettingsError("This GPU has no bf16. Set compute.precision: fp32.")
        return f"{count} of {torch.cuda.get_device_name()}"

    def _check_memory(self, stage: Stage) -> str:
        found, processes = self._estimate(stage), self._training_settings(stage).processes
        parts = ", ".join(f"{name} {size / _GB:.1f}" for name, size in found.on_device.items())
        note = f"about {found.total / _GB:.1f} GB a process ({parts})"
        in_memory, memory = processes * sum(found.offloaded.values()), psutil.virtual_memory().total
        if in_memory:
            note += f", and {in_memory / _GB:.0f} GB of the machine's memory"
        if available := self._gpu_bytes_for(stage):
            if found.total > available:
                raise SettingsError(
                    f"{note}. A GPU has {available / _GB:.0f} GB for it. {MEMORY_ADVICE}"
                )
        else:
            in_memory += processes * found.total
        if in_memory > memory and not self.gpu_bytes:
            raise SettingsError(f"{note}. The machine has {memory / _GB:.0f} GB. {MEMORY_ADVICE}")
        return note

    def _check_disk(self) -> str:
        shape = Shape.of(self._config, self._settings.rl.lora)
        # There are four checkpoints: the newest, the one being written, and the guard's two.
        checkpoints = 4 * (1 + self._settings.rl.has_critic) * 14 * shape.trained
        # There are seven copies of the weights: exports, outputs, and DVC's cache of them.
        exports = 7 * shape.parameters * (2 if self._compute.precision == "bf16" else 4)
        needed, free = checkpoints + exports, shutil.disk_usage(self.context.workspace.root).free
        note = f"about {needed / _GB:.1f} GB at the most, and {free / _GB:.0f} GB is free"
        if needed > free and not self.gpu_bytes:
            raise SettingsError(f"A run takes {note}.")
        return note

    def _check_sampler(self) -> str:
        sampler = self._settings.sampler
        if sampler.engine == "local":
            return "local"
        if not sampler.servers:
            return f"stages will start {' '.join(server_command(sampler))}"
        for url in sampler.servers:
            with closing(VllmClient(url, min(sampler.timeout, _SECONDS_TO_ANSWER))) as client:
                check_length(client, self._settings.rollout.max_total_tokens)
                client.call("/is_paused", method="GET")
        return f"all {len(sampler.servers)} vLLM servers answer, and can take new weights"

    def _check_mlflow(self) -> str:
        with open_store(self.context.workspace.state) as store:
            store.client.search_experiments(max_results=1)
        return "it answers"

    def _training_settings(self, stage: Stage) -> OptimizerSettings:
        return self._settings.sft if stage == "sft" else self._settings.rl

    @property
    def _compute(self) -> ComputeSettings:
        compute = self._settings.compute_for_engines
        if self.gpu_bytes and compute.precision == "auto":
            return compute.model_copy(update={"precision": "bf16"})
        return self.context.build.compute

    def _gpu_bytes_for(self, stage: Stage) -> float | None:
        if not self.gpu_bytes and choose_device(self._settings.compute).type == "cpu":
            return None
        total: float = self.gpu_bytes or torch.cuda.get_device_properties(0).total_memory
        is_shared = stage == "rl" and self._settings.sampler.shares_gpu(self._settings.rl.processes)
        return total * (1 - MEMORY_SHARE[True]) if is_shared else total

    def _estimate(self, stage: Stage) -> Estimate:
        settings, training, rl = self._settings, self._training_settings(stage), self._settings.rl
        shape, longest = Shape.of(self._config, training.lora), settings.rollout.max_total_tokens
        gpu_bytes = self._gpu_bytes_for(stage)
        if stage == "sft":
            return estimate(shape, self._compute, training.processes, longest, gpu_bytes=gpu_bytes)
        is_local = settings.sampler.engine == "local"
        has_copy = settings.sampler_needs_copy(training.processes)
        return estimate(
            shape,
            self._compute,
            training.processes,
            longest,
            trained_models=1 + rl.has_critic,
            frozen_models=(rl.diagnostics.kl_reference and not rl.lora) + has_copy,
            samples_meanwhile=is_local and rl.max_staleness > 0,
            gpu_bytes=gpu_bytes,
        )
