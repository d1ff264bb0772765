"""`trimtab serve`."""

from pathlib import Path

from trimtab.envs.agent import AgentSettings
from trimtab.errors import SettingsError
from trimtab.inference.settings import SamplerSettings
from trimtab.inference.vllm.process import server_command
from trimtab.registry.pruning import prune_downloads
from trimtab.registry.serving import Service
from trimtab.registry.sources import locate_trained
from trimtab.settings import Settings, check_section, check_settings, load_settings
from trimtab.tracking.settings import (
    REGISTRY_SCHEME,
    is_movable_version,
)
from trimtab.utils.processes import interrupt_on_signals
from trimtab.workspace import Workspace

_DEFAULTS = check_settings({"model": {"name": "scratch"}, "env": {"name": "bandit"}}, "defaults")
"""Outside a workspace, only the sections that every run has alike are read from these."""


def main(
    model: str | None,
    host: str,
    port: int,
    follow: float | None,
    engine: str | None,
    vllm: str | None,
    rest: list[str],
    part: str | None = None,
) -> None:
    here = Workspace(Path.cwd())
    has_settings = model is None or here.params.exists()
    settings = load_settings(Workspace.current().params) if has_settings else _DEFAULTS
    name, sampler = settings.registry.name, settings.sampler
    source = model or f"{REGISTRY_SCHEME}{name}@champion"
    if source.startswith(REGISTRY_SCHEME):
        name = source.removeprefix(REGISTRY_SCHEME).replace("@", "/").partition("/")[0]
    if follow is not None and not (follow > 0 and is_movable_version(source)):
        raise SettingsError("--follow takes some seconds, and a model like models:/NAME@ALIAS.")
    if vllm is not None:
        sampler = check_section(SamplerSettings, {"command": vllm}, "--vllm")

    def locate() -> Path:
        folder = locate_trained(source, here.state).absolute()
        prune_downloads(here, settings.retention)
        return folder

    interrupt_on_signals()
    service = Service(
        vllm=sampler if _uses_vllm(engine, sampler, vllm is not None or bool(rest)) else None,
        flags=rest,
        compute=settings.compute_for_engines,
        temperature=settings.evaluate.temperature,
        forward=_forwarded_models(settings, part),
        endpoints=settings.endpoints,
        name=name,
        host=host,
        port=port,
        log=_say,
        part=part,
    )
    try:
        service.run(locate, follow)
    except KeyboardInterrupt:
        _say("Stopped.")


def _forwarded_models(settings: Settings, part: str | None) -> dict[str, str]:
    """Returns the `env.forward` of the workspace's agent, or of the agents in its mixture."""
    forward: dict[str, str] = {}
    for name, own in settings.parts.items():
        if isinstance(own.env, AgentSettings) and (not name or part in (None, name)):
            for model, endpoint in own.env.forward.items():
                if forward.setdefault(model, endpoint) != endpoint:
                    raise SettingsError(f"The parts forward '{model}' differently. Pass --part.")
    return forward


def _uses_vllm(engine: str | None, sampler: SamplerSettings, has_vllm_flags: bool) -> bool:
    if engine == "local":
        if has_vllm_flags:
            raise SettingsError("--vllm and the flags after -- have no effect with --engine local.")
        return False
    try:
        server_command(sampler)
    except SettingsError:
        if engine or has_vllm_flags or "command" in sampler.model_fields_set:
            raise
        _say("vLLM is not installed, so the local sampler answers.")
        return False
    return True


def _say(text: str) -> None:
    print(text, flush=True)
