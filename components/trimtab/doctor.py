"""The checks of `trimtab doctor`, which find before a run what would make it fail."""

import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import psutil
import torch

from trimtab.callbacks import MessageList
from trimtab.datasets.tasks import describe_task_files
from trimtab.dry_run import DryRun, endings
from trimtab.envs.contract import temporary_env
from trimtab.episodes import Episode, turns_of
from trimtab.errors import DataError, SettingsError, naming_part
from trimtab.inference.vllm.client import VllmClient
from trimtab.inference.vllm.pool import MEMORY_SHARE, check_length
from trimtab.inference.vllm.process import server_command
from trimtab.models.devices import choose_device
from trimtab.models.logprobs import MEMORY_ADVICE
from trimtab.models.settings import ComputeSettings
from trimtab.rollout.actors import check_context
from trimtab.settings import Settings
from trimtab.stages.context import Context
from trimtab.stages.fingerprint import check_data, check_that_dvc_can_read
from trimtab.stages.model_shapes import ModelShapes, Stage
from trimtab.tracking.store import open_store
from trimtab.training.memory import Estimate, estimate
from trimtab.training.settings import OptimizerSettings

NEEDS = {
    "episodes": ("data", "model"),
    "demonstrations": ("episodes",),
    **dict.fromkeys(("sft memory", "rl memory", "disk"), ("model",)),
}
"""The checks that must pass before each of these can say anything new."""

_EPISODES = 8
_WEIGHT_FILES = ("*.safetensors", "*.bin")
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
        stages: list[Stage] = ["sft", "rl"] if self._settings.has_sft else ["rl"]
        has_sft = "sft" in stages
        demonstrations = partial(self._check_each_part, self._check_demonstrations)
        return {
            "settings": self._check_settings,
            "data": self._check_data,
            "model": self._check_model,
            "episodes": partial(self._check_each_part, self._check_episodes),
            **({"demonstrations": demonstrations} if has_sft else {}),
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
    def _shapes(self) -> ModelShapes:
        return ModelShapes(self.context.build)

    @cached_property
    def _dry_runs(self) -> dict[str, DryRun]:
        return {
            name: DryRun.of(self.context.build, name, _EPISODES) for name in self._settings.parts
        }

    def _check_each_part(self, check: Callable[[DryRun], str]) -> str:
        notes = []
        for name, dry_run in self._dry_runs.items():
            with naming_part(name):
                notes.append(f"{name and f'{name}: '}{check(dry_run)}")
        return ". ".join(notes)

    def _check_settings(self) -> str:
        check_that_dvc_can_read(self.context)
        weights = self._settings.weights
        shares = (f"{name} ({each / sum(weights.values()):.0%})" for name, each in weights.items())
        return f"{self._settings.rl.algorithm} on {', '.join(shares) or self._settings.env.name}"

    def _check_data(self) -> str:
        check_data(self.context)
        notes = MessageList()
        for part in self.context.build.parts.values():
            with temporary_env(part.make_env) as env:
                describe_task_files(env, notes)
        return f"the environment has tasks, and its code and files load{notes}"

    def _check_model(self) -> str:
        config, (source, _) = self._shapes.config, self.context.build.locate_initial_model()
        for name, part in self._settings.parts.items():
            with naming_part(name):
                check_context(config, part.rollout)
        self._shapes.of("sft")
        if isinstance(source, Path) and not any(any(source.glob(each)) for each in _WEIGHT_FILES):
            raise DataError(f"{source} has no weights ({' or '.join(_WEIGHT_FILES)}).")
        parameters = self._shapes.of("rl").parameters
        return f"{config.get_text_config().model_type}, {parameters:,} parameters"

    def _check_episodes(self, dry_run: DryRun) -> str:
        episodes = dry_run.scripted_episodes()
        prompts = self._describe_prompts(dry_run, episodes)
        return f"random replies gave {endings(episodes)}; {prompts}"

    def _check_demonstrations(self, dry_run: DryRun) -> str:
        settings = dry_run.build.settings.cloning
        if settings.source == "none":
            return "it collects none"
        if teacher := settings.teacher:
            chat = self.context.build.chat(teacher.endpoint, teacher.model)
            options = {"temperature": settings.temperature} | teacher.options
            # Without the cache, since an earlier answer says nothing about the endpoint today.
            replace(chat, cache={}).ask([{"role": "user", "content": "Say OK."}], bool, **options)
            return f"{teacher.model} answers"
        if not (found := dry_run.demonstrations(notes := MessageList())):
            return "the policy will write them, which takes its weights and was not tried"
        rejected = "".join(f", {count} {why}" for why, count in found.rejected.most_common())
        prompts = self._describe_prompts(dry_run, found.kept)
        return f"the first few gave {len(found.kept)} kept{rejected}; {prompts}{notes}"

    def _describe_prompts(self, dry_run: DryRun, episodes: list[Episode]) -> str:
        encode = dry_run.chat_tokenizer.encode_prompt
        trained = (turn for turn in turns_of(episodes) if turn.train)
        longest = max((len(encode(turn.messages, turn.tools)) for turn in trained), default=0)
        limit = dry_run.build.settings.rollout.max_prompt_tokens
        return f"the longest prompt has {longest:,} of the {limit:,} tokens allowed"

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
        shape = self._shapes.of("rl")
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
                check_length(client, self._settings.max_total_tokens)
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
        shape, longest = self._shapes.of(stage), settings.max_total_tokens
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
