"""Times the prefix tree against the plain padded path, on SmolLM2-135M in fp32.

One group: 8 rows of 64 common, 24 task and 16 reply tokens.
"""

import random
import time
from collections.abc import Callable
from statistics import median

import torch

from trimtab.episodes import Row
from trimtab.policy.model import Policy
from trimtab.policy.settings import ComputeSettings, PromptSettings
from trimtab.rollout.local import local_sampler
from trimtab.rollout.sampler import Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, PROMPT_TOKENS, REPLY_TOKENS = 8, 64 + 24, 16
REPEATS = 3


def seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    once()
    return median(once() for _ in range(REPEATS))


def measure(prefix_tree: bool) -> dict[str, float]:
    policy = Policy.load(MODEL, PromptSettings(), ComputeSettings(prefix_tree=prefix_tree))
    rng, sampler = random.Random(0), local_sampler(policy)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.randrange(1000, 40000) for _ in range(count))

    prompt = tokens(PROMPT_TOKENS)
    rows = [Row.of_turn(prompt, tokens(REPLY_TOKENS)) for _ in range(GROUP_SIZE)]

    def sample() -> None:
        sampler.sync(0)
        sampler.sample([Request(prompt, seed) for seed in range(GROUP_SIZE)], 1.0, REPLY_TOKENS)

    def train() -> float:
        policy.scorer(rows).logp.mean().backward()
        return policy.model.get_input_embeddings().weight.grad.sum().item()  # Waits for a GPU.

    return {"sampling": seconds(sample), "forward and backward": seconds(train)}


if __name__ == "__main__":
    tree, plain = measure(prefix_tree=True), measure(prefix_tree=False)
    print(f"{torch.get_num_threads()} threads, median of {REPEATS}")
    for name in tree:
        ratio = plain[name] / tree[name]
        print(f"{name}: tree {tree[name]:.2f} s, plain {plain[name]:.2f} s, {ratio:.1f} times")
