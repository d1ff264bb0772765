"""A trained model, ready to play."""

from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Self

from trimtab.datasets.task_sources import tasks_of
from trimtab.endpoints.settings import Endpoint
from trimtab.envs.registry import EnvFactory
from trimtab.episodes import Episode, Task
from trimtab.errors import DataError, TrimtabError
from trimtab.policy.card import CARD_NAME, ModelCard
from trimtab.policy.model import Policy
from trimtab.policy.settings import ComputeSettings
from trimtab.rollout.local import local_actor
from trimtab.rollout.loop import Rollouts
from trimtab.rollout.settings import RolloutSettings
from trimtab.settings import load_settings
from trimtab.tracking.sources import locate_model
from trimtab.workspace import Workspace


def _endpoints_here() -> dict[str, Endpoint]:
    """Addresses belong to a workspace, and not to a model."""
    params = Workspace(Path.cwd()).params
    with suppress(TrimtabError):  # It may be another program's params.yaml, or absent.
        return load_settings(params).endpoints
    return {}


class Agent:
    """Plays the environment that it was trained in, with the prompts that it was trained on."""

    def __init__(self, folder: Path) -> None:
        card = ModelCard.read(folder)
        self._policy = Policy.load(folder, card.prompt, ComputeSettings())
        self._make_env = EnvFactory(card.settings["env"], _endpoints_here())
        limits = RolloutSettings(**card.settings["rollout"])
        self._rollouts = Rollouts(self._make_env, card.prompt, limits)

    @classmethod
    def load(cls, source: str | PathLike[str]) -> Self:
        """Loads a folder that Trimtab wrote, `models:/NAME/VERSION` or `models:/NAME@ALIAS`.

        The registry is the one at MLFLOW_TRACKING_URI, or else the current workspace's.
        """
        folder = locate_model(str(source), Workspace(Path.cwd()).state)
        if not isinstance(folder, Path):
            raise DataError(f"{source} has no {CARD_NAME}: Trimtab did not train it.")
        return cls(folder)

    def play(self, task: Task | None = None, *, seed: int = 0, temperature: float = 0.0) -> Episode:
        """Plays one episode, of the environment's first task unless another is given."""
        task = task or next(iter(tasks_of(self._make_env())))
        actor = local_actor(self._policy, self._rollouts.limits, temperature)
        return self._rollouts.play_one(actor, task, seed)
