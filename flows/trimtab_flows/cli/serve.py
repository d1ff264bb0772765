"""`trimtab serve`."""

from pathlib import Path

from trimtab.errors import SettingsError
from trimtab.inference.settings import SamplerSettings
from trimtab.inference.vllm.process import server_command
from trimtab.registry.pruning import prune_downloads
from trimtab.registry.serving import Service
from trimtab.registry.sources import locate_trained
from trimtab.settings import check_section, load_settings
from trimtab.tracking.settings import (
    REGISTRY_SCHEME,
    RegistrySettings,
    RetentionSettings,
    is_movable_version,
)
from trimtab.utils.processes import interrupt_on_signals
from trimtab.workspace import Workspace


def main(
    model: str | None, host: str, port: int, follow: float | None, vllm: str | None, rest: list[str]
) -> None:
    here = Workspace(Path.cwd())
    sampler, name, retention = SamplerSettings(), RegistrySettings().name, RetentionSettings()
    if model is None or here.params.exists():
        settings = load_settings(Workspace.current().params)
        sampler, name, retention = settings.sampler, settings.registry.name, settings.retention
    source = model or f"{REGISTRY_SCHEME}{name}@champion"
    if source.startswith(REGISTRY_SCHEME):
        name = source.removeprefix(REGISTRY_SCHEME).replace("@", "/").partition("/")[0]
    if follow is not None and not (follow > 0 and is_movable_version(source)):
        raise SettingsError("--follow takes some seconds, and a model like models:/NAME@ALIAS.")
    if vllm is not None:
        sampler = check_section(SamplerSettings, {"command": vllm}, "--vllm")

    def locate() -> Path:
        folder = locate_trained(source, here.state).absolute()
        prune_downloads(here, retention)
        return folder

    interrupt_on_signals()
    service = Service(server_command(sampler), rest, name, host, port, sampler.timeout, _say)
    try:
        service.run(locate, follow)
    except KeyboardInterrupt:
        _say("Stopped.")


def _say(text: str) -> None:
    print(text, flush=True)
