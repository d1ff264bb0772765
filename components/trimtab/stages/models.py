"""The models that stages load and write."""

from pathlib import Path

from trimtab.allocator import keep_freed_memory
from trimtab.policy import scratch
from trimtab.policy.adapters import add_adapters
from trimtab.policy.card import CARD_NAME, ModelCard
from trimtab.policy.model import Policy
from trimtab.policy.prompts import PromptBuilder
from trimtab.policy.settings import SCRATCH, LoraSettings, PromptSettings
from trimtab.rollout.loop import Rollouts
from trimtab.stages.context import Context
from trimtab.tracking.sources import locate_model


def load_base(context: Context) -> Policy:
    """The model that `model.name` names, to be prompted in this workspace's way."""
    settings, model = context.settings, context.settings.model
    if model.name != SCRATCH:
        source = locate_model(model.name, context.workspace.state, model.revision)
        return load_from(context, source, settings.prompt, model.revision)
    prompts = _prompts(context)
    words = [prompts.system, *(context.make_env().actions or ()), *map(str, prompts.tools)]
    tokenizer = scratch.build_tokenizer(" ".join(words), model.scratch.tokens)
    built = scratch.build_model(model.scratch, tokenizer, settings.seed)
    policy = Policy.of(built, tokenizer, settings.prompt, settings.compute, context.reporter)
    return _put_to_work(context, policy)


def load_start(context: Context) -> Policy:
    """The model that cloning begins with."""
    settings = context.settings
    if not settings.model.warm_start:
        return load_base(context)
    source = locate_model(settings.model.warm_start, context.workspace.state)
    return load_from(context, source, settings.prompt)


def load_model(context: Context, name: Path | str) -> Policy:
    """Any model, prompted as its card says if it has one for this environment's reply format."""
    if name == context.settings.model.name == SCRATCH:
        return load_base(context)
    source = locate_model(str(name), context.workspace.state)
    prompt = context.settings.prompt
    if isinstance(source, Path) and (source / CARD_NAME).exists():
        trained_on = ModelCard.read(source).prompt
        prompt = trained_on if trained_on.format == prompt.format else prompt
    return load_from(context, source, prompt)


def load_from(
    context: Context, source: Path | str, prompt: PromptSettings, revision: str | None = None
) -> Policy:
    compute = context.settings.compute
    return _put_to_work(context, Policy.load(source, prompt, compute, context.reporter, revision))


def _put_to_work(context: Context, policy: Policy) -> Policy:
    policy.scorer.ranks = context.ranks
    if policy.model.device.type == "cpu":
        keep_freed_memory()
    return policy


def make_trainable(context: Context, policy: Policy, lora: LoraSettings | None) -> Policy:
    if lora:
        add_adapters(policy.model, lora, context.settings.seed)
    return policy


def make_card(context: Context, iteration: int | None = None) -> ModelCard:
    prompts = _prompts(context)
    return ModelCard(
        prompt=context.settings.prompt,
        system=prompts.system,
        tools=prompts.tools,
        stage=context.stage,
        key=context.key,
        settings=context.own_settings,
        inputs=context.inputs,
        iteration=iteration,
    )


def _prompts(context: Context) -> PromptBuilder:
    return Rollouts(context.make_env, context.settings.prompt, context.settings.rollout).prompts
