"""Trains and exports families under ZeRO-3, as one rank: `python export_job.py FOLDER`."""

import torch

from families import FAMILIES
from helpers import PROMPT, make_tokenizer, run_as_rank
from trimtab.episodes import Row
from trimtab.errors import DataError
from trimtab.models.lora import add_adapters
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings
from trimtab.models.weights import export
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import make_engine
from trimtab.training.engines.process_group import join
from trimtab.training.settings import CheckpointSettings, SFTSettings
from trimtab.training.sft import train_sft

ROWS = [Row.of_turn(tuple(range(3, 20 + at)), tuple(range(30 + at, 40))) for at in range(6)]
# By name: the family, and its `lora` section.
CASES = {
    "fused experts": ("GLM-MoE", {"rank": 2}),
    "named experts": ("gpt-oss", {"rank": 2, "targets": ["q_proj", "experts"]}),
    "all experts": ("Qwen3-MoE", None),
    "recurrent": ("Qwen3.5", None),
    "shared keys": ("Gemma 4, multimodal", None),
    "shared keys with lora": ("Gemma 4, multimodal", {"rank": 2}),
}


def train_and_export(folder, name, ranks):
    """Returns the policy. With one rank it takes plain PyTorch, as the reference."""
    family, lora = CASES[name]
    sharding = {"zero": 3, "activation_checkpointing": True} if ranks.size > 1 else {}
    compute, engine = (
        ComputeSettings(device="cpu", **sharding),
        "deepspeed" if sharding else "torch",
    )
    settings = SFTSettings(engine=engine, learning_rate=1e-3, epochs=3, lora=lora)
    policy = Policy.of(FAMILIES[family](), make_tokenizer(), PROMPT, compute)
    policy.logprob_model.ranks = ranks
    if lora:
        add_adapters(policy.model, settings.lora, 0)
    engine = make_engine(policy.logprob_model, settings, compute)
    for step in range(2):  # Training must go on after an export's forward pass.
        checkpoints = Checkpoints(folder / f"checkpoints-{step}", CheckpointSettings(), ranks)
        train_sft(engine, ROWS, settings, 0, checkpoints)
        export(policy, folder / "model")
    return policy


def main(folder, names):
    ranks = join(torch.device("cpu"), f"file://{folder}/meeting")
    for name in names:
        policy = train_and_export(folder / name, name, ranks)
    try:
        export(policy, folder / "wrong", finish=lambda draft: (draft / "config.json").unlink())
    except DataError as error:
        (folder / f"error-{ranks.rank}").write_text(str(error))
    ranks.gather(None)


if __name__ == "__main__":
    run_as_rank(main)
