"""Times SmolVLM's update on one group of Sokoban from pictures, as a tree and padded.

The episodes and replies are made as in `real_prompts`. Both paths run the same model with the same
kernels, and take the pictures' features from the cache, where the sampler leaves them in a run.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from speed.real_prompts import group_rows
from trimtab.build import Builder
from trimtab.episodes import ImageToken
from trimtab.models.prefix_tree import PrefixTree
from trimtab.models.vision import vision_of
from trimtab.recipes import recipe_text
from trimtab.settings import check_settings, parse_yaml
from trimtab.training.engines.base import TorchEngine
from trimtab.training.sft import accumulate_gradients

MODEL = {
    "name": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "vision": {"processor": {"do_image_splitting": False}},
}


def measure(group_size: int, turns: int) -> dict[str, Any]:
    changes = {"model": MODEL, "compute": {"device": "cpu"}}
    settings = check_settings(parse_yaml(recipe_text("sokoban-vision"), "") | changes, "pictures")
    with tempfile.TemporaryDirectory() as folder:
        build = Builder(settings, Path(folder), tune_allocator=True)
        rows = group_rows(build, policy := build.base_policy(), group_size, turns)
    images = list({each.image for row in rows for each in row.ids if isinstance(each, ImageToken)})
    engine, tree = TorchEngine(policy.logprob_model, settings.rl), PrefixTree()
    for row in rows:
        tree.add(row.ids[:-1])

    def update(use_tree: bool, count: int = len(rows)) -> None:
        policy.logprob_model.use_tree = use_tree
        accumulate_gradients(engine, rows[:count])
        engine.step(settings.sft.learning_rate, 1.0)

    tower = _cpu_seconds(lambda: vision_of(policy.model).encode(policy.model, images))
    update(True, 1)  # The first step allocates the optimizer's state.
    return {
        "rows": len(rows),
        "pictures": len(images),
        "tokens": sum(len(row.ids) for row in rows),
        "tokens_distinct": len(tree),
        "tower_cpu_seconds": tower,
        "tree_cpu_seconds": _cpu_seconds(lambda: update(True)),
        "plain_cpu_seconds": _cpu_seconds(lambda: update(False)),
    }


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started
