"""`trimtab promote`."""

from trimtab.errors import SettingsError, TrimtabError
from trimtab.operations import promotion
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.tracking.registry import find_version, uri_of
from trimtab.tracking.store import open_store
from trimtab.workspace import Workspace
from trimtab_flows.terminal import TerminalReporter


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
            from trimtab.operations.challenge import challenge

            with TerminalReporter() as reporter:
                # A run may be using the GPUs that servers would take.
                context = Context("evaluate", workspace, settings, reporter).sampling_locally()
                decision = challenge(context, store, str(found.version))
    if not decision.promoted:
        raise TrimtabError(str(decision))
    print(decision)
