"""A trained model, ready to play."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import Self

from trimtab.envs.registry import make_environment, read_env_settings
from trimtab.episodes import Episode, Task
from trimtab.errors import DataError
from trimtab.policy.card import CARD_NAME, ModelCard
from trimtab.policy.model import Policy
from trimtab.policy.settings import ComputeSettings
from trimtab.rollout.local import local_actor
from trimtab.rollout.loop import Rollouts
from trimtab.rollout.settings import RolloutSettings
from trimtab.tracking.sources import locate_model
from trimtab.workspace import Workspace


class Agent:
    """Plays the environment that it was trained in, with the prompts that it was trained on."""

    def __init__(self, folder: Path) -> None:
        card = ModelCard.read(folder)
        self._policy = Policy.load(folder, card.prompt, ComputeSettings())
        self._make_env = partial(make_environment, read_env_settings(card.settings["env"]))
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
        task = task or next(iter(self._make_env().tasks()))
        actor = local_actor(self._policy, self._rollouts.limits, temperature)
        return self._rollouts.play_one(actor, task, seed)
