"""Gives a stage the sampler that the settings name, and ends any servers that it started."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

from trimtab.hashing import digest
from trimtab.policy.model import Policy
from trimtab.policy.weights import is_sharded
from trimtab.rollout.copy_sampler import CopySampler
from trimtab.rollout.local import check_context, local_sampler
from trimtab.rollout.players import ModelActor
from trimtab.rollout.sampler import Sampler
from trimtab.rollout.vllm.fleet import Fleet
from trimtab.rollout.vllm.sampler import VllmSampler
from trimtab.stages.context import Context


class Sampling:
    def __init__(self, context: Context, folder: Path | None = None) -> None:
        """`folder` takes the servers' logs, and by default the weights that they load."""
        self._settings, settings = context.settings, context.settings.sampler
        folder = (folder or context.workspace.state).resolve()
        self._longest = context.settings.rollout.longest
        store = settings.folder.expanduser().resolve() if settings.folder else folder
        weights = store / f"sampler-{digest(str(folder))}"
        is_local = settings.engine == "local"
        self._fleet = (
            None if is_local else Fleet(settings, self._longest, weights, folder, context.ranks)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._fleet:
            self._fleet.close()

    def actor(self, policy: Policy, temperature: float) -> ModelActor:
        """It takes the place of the one before, since they share the servers."""
        (sampler := self._sampler(policy)).sync(0)
        return ModelActor(policy.codec, sampler, self._settings.rollout, temperature)

    def following(self, trained: Policy, load_copy: Callable[[], Policy]) -> Sampler:
        """For a policy that an engine has taken in hand."""
        needs_copy = is_sharded(trained.model) or self._settings.rl.max_staleness
        if needs_copy and not self._fleet:
            check_context(trained, self._settings.rollout)
            return CopySampler(trained, load_copy())
        return self._sampler(trained)

    def _sampler(self, policy: Policy) -> Sampler:
        check_context(policy, self._settings.rollout)
        if self._fleet:
            return VllmSampler(self._fleet, policy, self._longest)
        return local_sampler(policy)
