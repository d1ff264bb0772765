"""`trimtab promote`."""

from trimtab.errors import SettingsError, TrimtabError
from trimtab.progress import ProgressCallback
from trimtab.registry import promotion
from trimtab.registry.versions import find_version, uri_of
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.tracking.store import open_store
from trimtab.workspace import Workspace


def main(version: str, force: bool, reason: str | None) -> None:
    if force != (reason is not None) or (reason is not None and not reason.strip()):
        raise SettingsError("--force needs a --reason, and --reason is only for --force.")
    workspace = Workspace.current()
    settings = load_settings(workspace.params)
    name = settings.registry.name
    with open_store(workspace.state) as store:
        if (found := find_version(store, uri_of(name, version))).name != name:
            raise SettingsError(f"This workspace's model is {name}, and not {found.name}.")
        if force and reason:
            decision = promotion.force(store, name, str(found.version), reason)
        else:
            from trimtab.registry.gate import run_gate

            with ProgressCallback() as callback:
                # A run may be using the GPUs that servers would take.
                context = Context("evaluate", workspace, settings.with_local_sampler(), callback)
                decision = run_gate(context, store, str(found.version))
    if not decision.promoted:
        raise TrimtabError(str(decision))
    print(decision)
