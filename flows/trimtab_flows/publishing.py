"""Registers a workspace's RL model. It changes the outside world, so it is not a DVC stage."""

from trimtab.files import read_json
from trimtab.settings import Settings
from trimtab.workspace import Workspace


def published_version(workspace: Workspace, settings: Settings) -> str | None:
    from trimtab.tracking.registry import registered_version
    from trimtab.tracking.store import open_store

    with open_store(workspace.state) as store:
        return registered_version(store, settings.registry.name, workspace.model("rl"))


def publish(workspace: Workspace, settings: Settings) -> str:
    from trimtab.tracking.registry import register
    from trimtab.tracking.store import open_store

    evaluation = read_json(workspace.reports / "evaluation.json")
    tags = {
        f"test.{key}": str(evaluation["rl"][key]) for key in ("success", "low", "high", "tasks")
    }
    tags |= {f"env.{key}": str(value) for key, value in evaluation["env"].items()}
    tags |= {"base_model": settings.model.name, "algorithm": settings.rl.algorithm}
    with open_store(workspace.state) as store:
        return register(store, settings.registry.name, workspace.model("rl"), tags)
