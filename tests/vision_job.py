"""Runs SFT on rows of which only some have pictures: `python vision_job.py FOLDER CASE...`."""

import numpy as np
import torch

from helpers import PROMPT, run_as_rank
from trimtab.episodes import Row
from trimtab.images import Image, with_images
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings, VisionSettings
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import make_engine
from trimtab.training.engines.process_group import join
from trimtab.training.settings import CheckpointSettings, SFTSettings
from trimtab.training.sft import train_sft
from zero_job import flat

CASES = ["trained-2", "trained-3", "frozen-3"]
"""Each names the tower's state and the ZeRO stage."""


def moved(folder, case, ranks):
    """Returns how the weights changed. One process takes plain PyTorch."""
    tower, zero = case.split("-")
    compute = ComputeSettings(device="cpu", zero=int(zero) if ranks.size > 1 else 1)
    vision = VisionSettings(train_tower=tower == "trained")
    policy = Policy.load(folder / "model", PROMPT, compute, vision=vision)
    policy.logprob_model.ranks, start = ranks, flat(policy.model)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 24, 3), np.uint8)
    first, second = map(Image.of, pixels)
    contents = [with_images(f"{n} ", each) for n, each in enumerate([[first], [], [second], []])]
    encode = policy.chat_tokenizer.encode_prompt
    rows = [Row.of_turn(encode([{"role": "user", "content": each}]), (7, 8)) for each in contents]
    engine = "deepspeed" if ranks.size > 1 else "torch"
    settings = SFTSettings(engine=engine, learning_rate=1e-3, epochs=2, batch_rows=3)
    checkpoints = Checkpoints(folder / f"{case}-{ranks.size}", CheckpointSettings(), ranks)
    train_sft(make_engine(policy.logprob_model, settings, compute), rows, settings, 0, checkpoints)
    return flat(policy.model) - start


def main(folder, cases):
    ranks = join(torch.device("cpu"), f"file://{folder}/meeting")
    torch.save({case: moved(folder, case, ranks) for case in cases}, folder / f"{ranks.rank}.pt")
    ranks.gather(None)


if __name__ == "__main__":
    run_as_rank(main)
