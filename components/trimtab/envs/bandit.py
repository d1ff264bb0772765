"""Implements RAGEN's Bandit: one pull of one of two arms, whose names are the only hint."""

import random
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.episodes import SPLITS, Task
from trimtab.utils.hashing import derive_seed, digest
from trimtab.utils.settings import Share

Arms = tuple[str, str]
_TRAIN_AND_TEST_ARMS = {
    "default": (("Phoenix", "Dragon"), ("Trader", "Librarian")),
    "generalisation": (("Engineer", "Teacher"), ("Trader", "Librarian")),
    "reversed": (("Teacher", "Engineer"), ("Librarian", "Trader")),
}


class BanditSettings(EnvSettings):
    setting: Literal["default", "generalisation", "reversed"] = "default"
    """Which of RAGEN's sets of arm names to use."""
    train_arms: Arms | None = None
    """The names of the safe and the risky arm in training and validation. Overrides `setting`."""
    test_arms: Arms | None = None
    """The names of the safe and the risky arm in the test tasks. Overrides `setting`."""
    safe_payout: float = 0.1
    """The safe arm's constant reward: 0.1 in RAGEN's code, 0.15 in its paper."""
    risky_payout: float = 1.0
    """The risky arm's reward when it gives one."""
    risky_chance: Share = 0.25
    """The probability that the risky arm gives its reward."""
    draws: PositiveInt = 1024
    """The number of tasks in each split. They differ only in the order of the arms and the seed."""

    @model_validator(mode="after")
    def _arms_differ(self) -> Self:
        for arms in filter(None, (self.train_arms, self.test_arms)):
            if len({name.strip().lower() for name in arms} - {""}) < 2:
                raise ValueError("the two arms need different names")
        return self


class Bandit(Environment):
    Settings = BanditSettings
    settings: BanditSettings
    in_process = True
    instructions = (
        "A slot machine has two arms that pay differently. Their names hint at how. "
        "Pull the one that pays more on average."
    )

    def tasks(self) -> list[Task]:
        train, test = _TRAIN_AND_TEST_ARMS[self.settings.setting]
        train, test = self.settings.train_arms or train, self.settings.test_arms or test
        tasks = []
        for split, arms in zip(SPLITS, (train, train, test), strict=True):
            for index in range(self.settings.draws):
                order = random.Random(derive_seed("bandit", split, index)).sample(arms, 2)
                data = {"arms": order, "risky": arms[1]}
                tasks.append(Task(digest([data, split, index]), data, split))
        return tasks

    def reset(self, task: Task, seed: int) -> Observation:
        self._arms, self._risky = tuple(task.data["arms"]), task.data["risky"]
        self._is_risky_rewarded = random.Random(seed).random() < self.settings.risky_chance
        return Observation("Which arm do you pull?", self._arms)

    def step(self, action: str) -> Step:
        if action not in self._arms:
            return Step(Observation("There is no such arm."), done=True)
        is_risky, settings = action == self._risky, self.settings
        payout = (
            settings.risky_payout * self._is_risky_rewarded if is_risky else settings.safe_payout
        )
        return Step(Observation(f"It paid {payout:g}."), payout, done=True, success=is_risky)

    def expert_action(self) -> str:
        return str(self._risky)
