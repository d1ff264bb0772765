"""Builds the parts of a run from its settings: episode source, policy, sampler and trainer.

The stages, `trimtab.train`, the arena, the promotion gate and the benchmarks all build through
here. PyTorch is imported only by the methods that need it, since it takes seconds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from diskcache import Cache

from trimtab.callbacks import NO_CALLBACK, Callback, CallbackList
from trimtab.chat.prompts import PromptBuilder
from trimtab.chat.settings import PromptSettings
from trimtab.datasets.tasks import split_tasks
from trimtab.envs.agent import AgentSettings
from trimtab.envs.contract import Environment, temporary_env
from trimtab.envs.registry import EnvFactory
from trimtab.episodes import SPLITS, Split, Task, in_part
from trimtab.errors import SettingsError, naming_part
from trimtab.evaluation.results import Results, evaluate
from trimtab.models.card import CARD_NAME, ModelCard
from trimtab.models.settings import SCRATCH, ComputeSettings, LoraSettings, VisionSettings
from trimtab.registry.sources import locate_model
from trimtab.rollout.mixture import MixedActor, MixedRollouts
from trimtab.rollout.rewards import Judge
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.settings import RolloutSettings
from trimtab.settings import Settings
from trimtab.training.checkpoints import Checkpoints, saved_layout
from trimtab.training.state import RLState
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks
from trimtab.utils.files import append_jsonl, write_jsonl
from trimtab.utils.hashing import derive_seed, digest
from trimtab.utils.http import ChatClient, Client
from trimtab.utils.runtime import keep_freed_memory
from trimtab.utils.settings import find_endpoint

if TYPE_CHECKING:
    from trimtab.chat.tokenization import ChatTokenizer
    from trimtab.harness.server import Harness
    from trimtab.inference.base import Sampler
    from trimtab.inference.vllm.pool import ServerPool
    from trimtab.models.policy import Policy
    from trimtab.rollout.actors import ModelActor, Part
    from trimtab.rollout.groups import GroupRollouts
    from trimtab.rollout.source import Actor, EpisodeSource
    from trimtab.training.learner import Learner
    from trimtab.training.rl import RLTrainer

_ANSWER_CACHE_BYTES = 8 << 30


@dataclass(frozen=True)
class Builder:
    """Makes the parts of one run. Leaving its `with` block stops the processes that it started."""

    settings: Settings
    state: Path
    """The folder for cached endpoint answers and downloaded registry versions."""
    callback: Callback = NO_CALLBACK
    ranks: Ranks = SINGLE_PROCESS
    tune_allocator: bool = False
    """Whether the process is Trimtab's own, so that it may change how glibc frees memory."""
    server_folder: Path | None = None
    """The folder for the vLLM servers' logs and weights. The default is `state`."""
    _clients: dict[str, Client] = field(default_factory=dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if pool := vars(self).pop("_server_pool", None):
            pool.close()
        if harness := vars(self).pop("_harness", None):
            harness.close()
        for part in vars(self).pop("_parts_of_mixture", {}).values():
            part.__exit__()

    # Parts and tasks

    @property
    def parts(self) -> dict[str, Builder]:
        """Returns a builder for each of `Settings.parts`. Only these have an environment."""
        return self._parts_of_mixture if self.settings.is_mixture else {"": self}

    @cached_property
    def _parts_of_mixture(self) -> dict[str, Builder]:
        parts = self.settings.parts.items()
        return {name: replace(self, settings=own, ranks=SINGLE_PROCESS) for name, own in parts}

    def task_lists(self) -> dict[Split, list[Task]]:
        """Returns the three task lists. A mixture's are those of its parts, one after another."""
        lists: dict[Split, list[Task]] = {split: [] for split in SPLITS}
        for name, part in self.parts.items():
            with naming_part(name), temporary_env(part.make_env) as env:
                for split, tasks in split_tasks(env, part.settings.tasks, self.callback).items():
                    lists[split] += [task.in_part(name) for task in tasks]
        return lists

    def tasks_of_parts(
        self, draw: Callable[[str, Environment, Settings], Iterable[Task]]
    ) -> list[Task]:
        """Calls `draw` with each part's name, environment and settings, and joins its tasks."""
        tasks = []
        for name, part in self.parts.items():
            with naming_part(name), temporary_env(part.make_env) as env:
                tasks += [task.in_part(name) for task in draw(name, env, part.settings)]
        return tasks

    # Episodes

    @cached_property
    def make_env(self) -> EnvFactory:
        return EnvFactory(self.settings.env.model_dump(mode="json"), self.settings.endpoints)

    @cached_property
    def prompts(self) -> PromptBuilder:
        return Rollouts(self.make_env, self.settings.prompt, self.settings.rollout).prompts

    def episode_source(
        self, policy: Policy | None = None, limits: RolloutSettings | None = None
    ) -> GroupRollouts:
        """Builds the source of episodes, with its rewards and judges.

        Args:
            policy: A model whose prompt settings replace the `prompt` section.
            limits: Replaces the `rollout` section. Of a mixture's, it replaces `max_error_share`.
        """
        limits = limits or self.settings.rollout
        if not self.settings.is_mixture:
            return self._source(policy.prompt if policy else self.settings.prompt, limits)
        sources, shared = {}, {"max_error_share": limits.max_error_share}
        for name, part in self.parts.items():
            with naming_part(name):
                own = part.settings.rollout.model_copy(update=shared)
                sources[name] = part._source(self._prompt_of(name, policy), own)
        return MixedRollouts(sources, limits, self.ranks)

    def _prompt_of(self, part: str, policy: Policy | None) -> PromptSettings:
        return (policy.part_prompts if policy else {}).get(part, self.parts[part].settings.prompt)

    def _source(self, prompt: PromptSettings, limits: RolloutSettings) -> GroupRollouts:
        settings = self.settings
        judges = [
            Judge(name, judge, reward.per == "turn", self.chat(judge.endpoint, judge.model))
            for name, reward in settings.rewards.items()
            if (judge := reward.judge)
        ]
        if isinstance(settings.env, AgentSettings):
            from trimtab.harness.source import AgentRollouts

            return AgentRollouts(self._harness, prompt, limits, judges, self.ranks)
        return Rollouts(
            self.make_env, prompt, limits, settings.workers, settings.rewards, judges, self.ranks
        )

    @cached_property
    def _harness(self) -> Harness:
        """Runs the user's agent for every source, since its workers take time to start."""
        from trimtab.harness.runner import AgentFactory
        from trimtab.harness.server import Harness

        settings = self.settings
        assert isinstance(settings.env, AgentSettings)
        factory = AgentFactory(settings.env, settings.rewards)
        return Harness(factory, settings.workers, settings.endpoints, self.callback)

    def versions(self) -> dict[str, Any]:
        """Returns the versions of the environment and the judges, which go with every score."""
        return {
            "env": {"name": self.settings.env.name, "version": self.env_version()},
            "judges": {
                in_part(part, name): {"model": judge.model, "prompt": digest(judge.prompt)}
                for part, settings in self.settings.parts.items()
                for name, reward in settings.rewards.items()
                if (judge := reward.judge)
            },
        }

    def env_version(self) -> str:
        """Returns the environment's version, or a mixture's as in `lake/1, rooms/2`."""
        versions = (in_part(name, part.make_env().version) for name, part in self.parts.items())
        return ", ".join(map(str, versions))

    def chat(self, endpoint: str, model: str) -> ChatClient:
        """Connects to a chat model. An endpoint has one client, so `max_calls` counts all calls."""
        if endpoint not in self._clients:
            address = find_endpoint(self.settings.endpoints, endpoint)
            self._clients[endpoint] = Client(endpoint, address)
        answers = Cache(self.state / "answers", size_limit=_ANSWER_CACHE_BYTES)
        return ChatClient(self._clients[endpoint], model, answers)

    # Policies

    @cached_property
    def compute(self) -> ComputeSettings:
        """Returns the `compute` section, with the precision that `auto` gives on this machine."""
        from trimtab.models.devices import choose_precision

        compute = self.settings.compute_for_engines
        return compute.model_copy(update={"precision": choose_precision(compute)})

    def base_policy(self) -> Policy:
        """Loads the model that `model.name` names, or builds a new one for `scratch`."""
        settings, model = self.settings, self.settings.model
        source, revision = self._locate_base_model()
        if source is not None:
            return self.policy_from(source, revision=revision, is_start=True)
        self._check_vision(None)
        from trimtab.models import scratch
        from trimtab.models.policy import Policy

        words = []
        for part in self.parts.values():
            prompts = part.prompts
            words += [prompts.system, *(part.make_env().actions or ()), *map(str, prompts.tools)]
        has_tower = model.scratch.tower is not None
        tokenizer = scratch.build_tokenizer(" ".join(words), model.scratch.tokens, has_tower)
        built = scratch.build_model(model.scratch, tokenizer, settings.seed)
        return self._prepare(
            Policy.of(
                built, tokenizer, settings.policy_prompt, self.compute, self.callback, has_tower
            )
        )

    def base_chat_tokenizer(self) -> ChatTokenizer:
        """Loads the base model's tokenizer and chat template, without the model's weights."""
        return self._load_chat_tokenizer(*self._locate_base_model())

    def initial_chat_tokenizer(self) -> ChatTokenizer:
        """Does the same for the model that SFT starts from."""
        return self._load_chat_tokenizer(*self.locate_initial_model())

    def locate_initial_model(self) -> tuple[Path | str | None, str | None]:
        """Returns the source and revision that SFT starts from. A new model has no source."""
        if warm_start := self.settings.model.warm_start:
            return locate_model(warm_start, self.state), None
        return self._locate_base_model()

    def _locate_base_model(self) -> tuple[Path | str | None, str | None]:
        if (model := self.settings.model).name == SCRATCH:
            return None, None
        return locate_model(model.name, self.state, model.revision), model.revision

    def _load_chat_tokenizer(
        self, source: Path | str | None, revision: str | None
    ) -> ChatTokenizer:
        from trimtab.models.loading import load_chat_tokenizer

        if source is None:
            return self.base_policy().chat_tokenizer
        self._check_vision(source, revision)
        prompt, image_options = self.settings.policy_prompt, self.settings.model.vision.processor
        chat_tokenizer = load_chat_tokenizer(source, prompt, revision, image_options)
        chat_tokenizer.check()
        return chat_tokenizer

    def check_initial_model(self) -> None:
        """Refuses a model that cannot take the run's pictures. It reads only its configuration."""
        if self._needs_vision:
            self._check_vision(*self.locate_initial_model())

    @cached_property
    def _needs_vision(self) -> bool:
        """Whether an environment or the settings say that the model will be shown pictures."""
        for name, part in self.parts.items():
            with naming_part(name), temporary_env(part.make_env) as env:
                if env.shows_images:
                    return True
        return self.settings.model.vision != VisionSettings()

    def _check_vision(self, source: Path | str | None, revision: str | None = None) -> None:
        if not self._needs_vision:
            return
        if source is not None:
            from trimtab.models.loading import load_config
            from trimtab.models.processor import require_vision

            require_vision(load_config(source, revision), source)
        elif not self.settings.model.scratch.tower:
            raise SettingsError(
                "The run shows pictures, and the new model (scratch) has no vision tower. "
                "Add `tower: {}` under model.scratch."
            )

    def initial_policy(self) -> Policy:
        """Loads the model that SFT starts from: `model.warm_start`, or else the base model."""
        if warm_start := self.settings.model.warm_start:
            return self.policy_from(locate_model(warm_start, self.state), is_start=True)
        return self.base_policy()

    def policy(self, name: Path | str) -> Policy:
        """Loads any model, with the prompt settings of its card if they fit this environment.

        Args:
            name: A folder, a Hugging Face name, `models:/NAME/VERSION` or `models:/NAME@ALIAS`.
        """
        if name == self.settings.model.name == SCRATCH:
            return self.base_policy()
        source, prompts = locate_model(str(name), self.state), {}
        if is_trained := isinstance(source, Path) and (source / CARD_NAME).exists():
            card = ModelCard.read(Path(source))
            for part, own in self.settings.parts.items():
                trained_on = card.prompt_for(part, own.env.name)
                if trained_on and trained_on.format == own.prompt.format:
                    prompts[part] = trained_on
        policy = self.policy_from(source, prompts.pop("", None), is_start=not is_trained)
        return replace(policy, part_prompts=prompts)

    def policy_from(
        self,
        source: Path | str,
        prompt: PromptSettings | None = None,
        revision: str | None = None,
        is_start: bool = False,
    ) -> Policy:
        """Loads a folder or a Hugging Face name, by default with this run's prompt settings.

        `model.vision.processor` applies only to a model that a run starts from, as `is_start`
        says. A trained model keeps the image processor that it was trained with.
        """
        from trimtab.models.policy import Policy

        self._check_vision(source, revision)
        prompt = prompt or self.settings.policy_prompt
        compute, model = self.compute, self.settings.model
        options = model.vision.processor if is_start else {}
        vision = VisionSettings(train_tower=model.trains_tower, processor=options)
        return self._prepare(Policy.load(source, prompt, compute, self.callback, revision, vision))

    def with_lora(self, policy: Policy, lora: LoraSettings | None) -> Policy:
        """Adds LoRA adapters to the policy in place, if `lora` is given, and returns it."""
        if lora:
            from trimtab.models.lora import add_adapters

            add_adapters(policy.model, lora, self.settings.seed)
        return policy

    def _prepare(self, policy: Policy) -> Policy:
        policy.logprob_model.ranks = self.ranks
        if self.tune_allocator and policy.model.device.type == "cpu":
            keep_freed_memory()
        return policy

    # Sampling

    def actor(self, policy: Policy, temperature: float) -> ModelActor:
        """Builds an actor that samples from the policy. Under vLLM it replaces the previous one."""
        from trimtab.rollout.actors import ModelActor

        (sampler := self._sampler(policy)).update_weights(0)
        limits, parts = self.settings.rollout, self.parts_for(policy)
        return ModelActor(policy.chat_tokenizer, sampler, limits, temperature, parts=parts)

    def parts_for(self, policy: Policy) -> dict[str, Part]:
        """Returns the policy's tokenizer for each part of a mixture, with its limits and weight."""
        from trimtab.rollout.actors import Part

        parts, tokenizers = {}, dict[object, "ChatTokenizer"]()
        for name, weight in self.settings.weights.items():
            prompt = self._prompt_of(name, policy)
            # Most parts can share a tokenizer, which takes a while to check and to hash.
            if (key := (prompt.format, prompt.thinking, prompt.history)) not in tokenizers:
                with naming_part(name):
                    tokenizers[key] = policy.chat_tokenizer.for_prompt(prompt)
            parts[name] = Part(tokenizers[key], self.parts[name].settings.rollout, weight)
        return parts

    def evaluate(self, policy: Policy, tasks: Sequence[Task], name: str) -> Results:
        """Evaluates a policy as the `evaluate` section says. `name` labels the progress bar."""
        actor = self.actor(policy, self.settings.evaluate.temperature)
        return self._evaluate(self.episode_source(policy), actor, tasks, name)

    def evaluate_endpoint(
        self, endpoint: str, model: str, options: Mapping[str, Any], tasks: Sequence[Task]
    ) -> Results:
        """Evaluates a model behind an entry of `endpoints`. `options` go into each request."""
        from trimtab.rollout.actors import EndpointActor

        # No answer is cached, since another model may have the same name tomorrow.
        chat = ChatClient(Client(endpoint, find_endpoint(self.settings.endpoints, endpoint)), model)
        options = {"temperature": self.settings.evaluate.temperature, **options}
        formats = {name: part.prompts.format for name, part in self.parts.items()}
        actor = MixedActor({name: EndpointActor(chat, formats[name], options) for name in formats})
        return self._evaluate(self.episode_source(), actor, tasks, model)

    def _evaluate(
        self, source: EpisodeSource, actor: Actor, tasks: Sequence[Task], name: str
    ) -> Results:
        repeats, seed = self.settings.evaluate.episodes_per_task, self.settings.seed
        label = f"evaluate {name}"
        return evaluate(
            source, actor, tasks, repeats, derive_seed(seed, "test"), label, self.callback
        )

    def _sampler(self, policy: Policy, load_copy: Callable[[], Policy] | None = None) -> Sampler:
        """Builds the sampler. A policy in training gives `load_copy`, in case it needs a copy."""
        from trimtab.inference.local import CopySampler, local_sampler
        from trimtab.inference.vllm.sampler import VllmSampler
        from trimtab.rollout.actors import check_context

        for name, part in self.settings.parts.items():
            with naming_part(name):
                check_context(policy.model.config, part.rollout)
        if self.settings.sampler.engine == "vllm":
            return VllmSampler(self._server_pool, policy, self.settings.max_total_tokens)
        if load_copy and self.settings.sampler_needs_copy(self.ranks.size):
            return CopySampler(policy, load_copy())
        return local_sampler(policy)

    @cached_property
    def _server_pool(self) -> ServerPool:
        from trimtab.inference.vllm.pool import ServerPool

        settings, logs = self.settings.sampler, (self.server_folder or self.state).resolve()
        store = settings.folder.expanduser().resolve() if settings.folder else logs
        weights = store / f"sampler-{digest(str(logs))}"
        return ServerPool(settings, self.settings.max_total_tokens, weights, logs, self.ranks)

    # Training

    def resuming(self, folder: Path) -> Self:
        """Returns a builder for which `precision: auto` is that of the checkpoints in a folder."""
        compute, saved = self.settings.compute, saved_layout(folder).get("compute.precision")
        if compute.precision != "auto" or not saved:
            return self
        compute = compute.model_copy(update={"precision": saved})
        return replace(self, settings=self.settings.model_copy(update={"compute": compute}))

    def checkpoints(self, stage: Literal["sft", "rl"], folder: Path) -> Checkpoints:
        """Opens a stage's checkpoint folder, which must be unique to its settings and inputs."""
        compute = self.resuming(folder).compute
        sharding = compute.model_dump(include={"precision", "zero", "offload"})
        layout = {f"compute.{key}": value for key, value in sharding.items()}
        layout[f"{stage}.processes"] = self.ranks.size
        return Checkpoints(folder, self.settings.checkpoints, self.ranks, layout, self.callback)

    @contextmanager
    def rl_trainer(
        self,
        load_policy: Callable[[], Policy],
        train_tasks: Sequence[Task],
        validation_tasks: Sequence[Task],
        checkpoints: Checkpoints,
        history: Path | None = None,
        tracker: Callback = NO_CALLBACK,
        source: EpisodeSource | None = None,
    ) -> Iterator[RLTrainer]:
        """Builds the RL trainer, restored from the newest checkpoint if there is one.

        Args:
            load_policy: Loads a new copy of the starting model. The policy, the reference model
                and the critic each get one.
            train_tasks: The tasks to roll out.
            validation_tasks: The tasks that select the best checkpoint.
            checkpoints: Where the run saves and resumes.
            history: The file that gets one JSON object for each iteration.
            tracker: A further callback. After a resume it also gets the earlier iterations.
            source: Where episodes come from. The default is the settings' environment.
        """
        from trimtab.models.weights import export
        from trimtab.training.rl import RLTrainer

        settings = self.settings
        policy = self.with_lora(load_policy(), settings.rl.lora)
        with closing(self._learner(policy, load_policy)) as learner:
            state = checkpoints.restore(learner, RLState)
            if state.iteration:
                self.callback.on_message(f"Resuming RL after iteration {state.iteration}.")
            if history and self.ranks.is_main_process:
                tracker = CallbackList(_HistoryFile(history), tracker)
            for record in state.records[: state.reviewed]:
                tracker.on_log("rl", record["iteration"], record)
            parts = self.parts_for(policy)
            yield RLTrainer(
                settings=settings.rl,
                # They bound a row's length, which some losses divide by.
                limits=max(
                    (part.rollout for part in settings.parts.values()),
                    key=lambda limits: limits.max_turns * limits.max_reply_tokens,
                ),
                seed=settings.seed,
                source=source or self.episode_source(),
                train_tasks=train_tasks,
                validation_tasks=validation_tasks,
                chat_tokenizer=policy.chat_tokenizer,
                sampler=self._sampler(policy, load_policy),
                learner=learner,
                checkpoints=checkpoints,
                export=partial(export, policy),
                state=state,
                callback=CallbackList(tracker, self.callback),
                parts=parts,
                expert=self._expert(policy, parts) if settings.rl.replay.expert else None,
            )

    def _expert(self, policy: Policy, parts: Mapping[str, Part]) -> Actor:
        from trimtab.rollout.actors import ExpertActor

        if not parts:
            return ExpertActor(policy.chat_tokenizer, self.prompts.format, self.settings.rollout)
        return MixedActor(
            {
                name: ExpertActor(part.chat_tokenizer, self.parts[name].prompts.format, part.limits)
                for name, part in parts.items()
            }
        )

    def _learner(self, policy: Policy, load_policy: Callable[[], Policy]) -> Learner:
        from trimtab.models.critic import Critic
        from trimtab.models.lora import AdaptersDisabled
        from trimtab.training.engines.base import make_engine
        from trimtab.training.learner import Learner

        settings, compute = self.settings.rl, self.compute
        critic = None
        if settings.has_critic:
            body = self.with_lora(load_policy(), settings.lora).logprob_model
            critic = make_engine(Critic(body), settings, compute)
        engine = make_engine(policy.logprob_model, settings, compute)
        if not settings.diagnostics.kl_reference:
            return Learner(engine, None, critic)
        if settings.lora:
            return Learner(engine, AdaptersDisabled(policy.logprob_model), critic)
        return Learner(engine, load_policy().logprob_model, critic)


class _HistoryFile(Callback):
    """Empties a JSONL file, and then appends each iteration's record to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        write_jsonl(path, [])

    def on_log(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        append_jsonl(self._path, metrics)
