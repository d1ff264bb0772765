"""The policy and its critic, and all that one batch of groups does to them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trimtab.algorithms.advantages import episode_scores
from trimtab.algorithms.filters import Batch
from trimtab.algorithms.switches import SwitchState, grown_clip
from trimtab.episodes import episodes_of
from trimtab.policy.scoring import Scoring
from trimtab.rollout.settings import RolloutSettings
from trimtab.training.engine import Engine
from trimtab.training.experience import prepare
from trimtab.training.settings import RlSettings
from trimtab.training.state import Record
from trimtab.training.update import update, update_critic


@dataclass(frozen=True)
class Learner:
    engine: Engine
    reference: Scoring
    critic: Engine | None = None

    def learn(
        self,
        batch: Batch,
        settings: RlSettings,
        limits: RolloutSettings,
        switches: SwitchState,
        iteration: int,
        seed: int,
        is_on_policy: bool = False,
    ) -> Record:
        record: Record = {}
        scores = episode_scores(episodes_of(batch.sampled), settings.advantage)
        mean_score = float(scores.mean()) if len(scores) else switches.baseline or 0.0
        baseline = switches.follow_score(mean_score, settings.advantage.baseline_decay)
        with timed(record, "scoring"):
            policy, critic = self.engine.scorer, self.critic.scorer if self.critic else None
            experience = prepare(
                batch.kept,
                policy,
                self.reference,
                settings,
                limits.temperature,
                critic,
                baseline,
                is_on_policy,
            )
        if experience is None:
            return record
        dials = _switched_dials(settings, switches, iteration, experience.metrics()["entropy"])
        settings = settings.model_copy(update=dials)
        with timed(record, "update"):
            record |= update(self.engine, experience, settings, limits, seed)
            if self.critic:
                record |= update_critic(self.critic, experience, settings, limits, seed)
        return record | experience.metrics() | dials

    def save(self, folder: Path) -> None:
        self.engine.save(folder)
        if self.critic:
            (folder / "critic").mkdir(exist_ok=True)
            self.critic.save(folder / "critic")

    def load(self, folder: Path) -> None:
        self.engine.load(folder)
        if self.critic:
            self.critic.load(folder / "critic")

    def close(self) -> None:
        for engine in filter(None, (self.critic, self.engine)):
            engine.close()


def _switched_dials(
    settings: RlSettings, switches: SwitchState, iteration: int, entropy: float
) -> dict[str, float]:
    dials = {}
    if floor := settings.entropy_floor:
        switches.follow_entropy(entropy, floor)
        dials["entropy_coef"] = settings.entropy_coef + switches.entropy_bonus
    if clip := settings.growing_clip:
        final = settings.max_grad_norm
        dials["max_grad_norm"] = grown_clip(iteration, settings.iterations, final, clip)
    return dials


@contextmanager
def timed(record: Record, phase: str) -> Iterator[None]:
    started, key = time.perf_counter(), f"seconds_{phase}"
    yield
    record[key] = record.get(key, 0.0) + time.perf_counter() - started
