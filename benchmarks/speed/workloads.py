"""Defines the workloads that Trimtab and TRL both run. It imports neither library."""

import random
from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE, WEIGHT_DECAY, KL, CLIP = 1e-6, 0.01, 0.04, 0.2
_WORDS = range(300, 1000)


def words(count: int, *seed: object) -> list[int]:
    """Returns random token ids. The model's entropy after them is high, so replies differ early."""
    return random.Random(repr(seed)).choices(_WORDS, k=count)


def reward(reply: list[int]) -> float:
    return sum(reply) % 101 / 100


@dataclass(frozen=True)
class Workload:
    groups: int
    group_size: int
    instructions: int
    """Tokens that every prompt starts with."""
    observation: int
    reply: int
    turns: int = 1
    history: bool = True

    def system(self) -> list[int]:
        return words(self.instructions, "instructions")

    def opening(self, task: int) -> list[int]:
        return words(self.observation, "task", task)

    @property
    def sampled_tokens(self) -> int:
        return self.groups * self.group_size * self.turns * self.reply


WORKLOADS = {
    "shared": Workload(4, 8, 64, 24, 16),
    "multiturn": Workload(2, 8, 200, 30, 16, turns=5),
    "long_replies": Workload(2, 4, 0, 24, 128),
}
GPU_WORKLOADS = {
    "multiturn": Workload(8, 8, 1000, 100, 64, turns=4),
    "long_replies": Workload(8, 8, 0, 128, 256),
}
