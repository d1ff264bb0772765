"""Trains one batch in many ways, alone or as one rank: `python zero_job.py FOLDER`."""

import math
import pickle
from dataclasses import replace

import torch

from helpers import LIMITS, PROMPT, run_as_rank
from trimtab.algorithms.filters import RolloutBatch
from trimtab.algorithms.schedules import ScheduleState
from trimtab.models.critic import Critic
from trimtab.models.kernels import chunked_logprobs
from trimtab.models.lora import AdaptersDisabled, add_adapters
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings
from trimtab.models.weights import full_tensors
from trimtab.training.batch import build_training_batch
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import make_engine
from trimtab.training.engines.process_group import join
from trimtab.training.learner import Learner, update_policy
from trimtab.training.settings import CheckpointSettings, RLSettings, SFTSettings
from trimtab.training.sft import train_sft
from trimtab.utils.distributed import SINGLE_PROCESS

# By name: changes to `rl`, and to `compute`.
CASES = {
    "sampo": ({}, {}),
    "one rank without rows": ({"minibatch_rows": 1, "rows": 3}, {}),
    # The second step reuses the episodes, which only the oracle's own pass would correct for.
    "one step": ({"minibatch_rows": 1000, "correction": {"name": "none"}}, {}),
    "padded": ({}, {"prefix_tree": False}),
    "tied": ({"model": "tied"}, {}),
    "critic": ({"algorithm": "starpo_ppo", "minibatch_rows": 9}, {}),
    "lora": ({"lora": {"rank": 2}}, {"activation_checkpointing": True}),
    "recomputed": ({}, {"activation_checkpointing": True}),
    "offload": ({}, {"offload": "optimizer"}),
    "bf16": ({}, {"precision": "bf16"}),
    "sft": ({"sft": True}, {}),
}


def flat(model):
    return torch.cat([tensor.flatten().float().clone() for _, tensor in full_tensors(model)])


def run_case(folder, name, zero, ranks):
    changes, computing = map(dict, CASES[name])
    if zero == 3 and "offload" in computing:
        computing["offload"] = "all"
    if not zero:  # The oracle: plain PyTorch.
        computing = {}
    compute = ComputeSettings(device="cpu", zero=zero or 1, tokens_per_pass=150, **computing)
    source, rows, is_sft = changes.pop("model", "start"), changes.pop("rows", None), name == "sft"
    changes.pop("sft", None)
    common = {"engine": "deepspeed" if zero else "torch", "learning_rate": 1e-3}
    settings = RLSettings(**common | {"minibatch_rows": 32, "max_grad_norm": 0.1} | changes)

    def load(trained=True):
        policy = Policy.load(folder / source, PROMPT, compute)
        policy.logprob_model.ranks = ranks
        policy.logprob_model.tokens_per_pass += 200 * ranks.rank  # As unequal free memory would.
        if trained and settings.lora:
            add_adapters(policy.model, settings.lora, 0)
        return policy

    groups, policy = pickle.loads((folder / "groups.pickle").read_bytes()), load()
    if rows:
        episodes = [replace(each, turns=each.turns[:1]) for each in groups[0].episodes[:rows]]
        groups = [replace(groups[0], episodes=tuple(episodes))]
    start = flat(policy.model)
    critic = (
        make_engine(Critic(load().logprob_model), settings, compute)
        if settings.has_critic
        else None
    )
    engine = make_engine(policy.logprob_model, settings, compute)
    reference = (
        AdaptersDisabled(policy.logprob_model) if settings.lora else load(False).logprob_model
    )
    learner, saved = Learner(engine, reference, critic), folder / f"{name}-{zero}-{ranks.size}"

    def learn():
        batch, is_lazy = RolloutBatch(groups, [], 1), bool(zero) and name == "one step"
        record = learner.update(batch, settings, LIMITS, ScheduleState(), 0, 0, is_lazy)
        return {key: value for key, value in record.items() if not key.startswith("seconds")}

    if is_sft:
        demos = [policy.chat_tokenizer.row(t) for g in groups for e in g.episodes for t in e.turns][
            :33
        ]
        checkpoints = Checkpoints(saved, CheckpointSettings(), ranks)
        train_sft(engine, demos, SFTSettings(**common, epochs=1), 0, checkpoints)
        return {"moved": flat(policy.model) - start, "records": [], "replays": []}

    records, replays = [], []
    for step in ("first", "second"):  # Before the optimizer has a state, and after.
        with ranks.atomic_dir(saved / step) as draft:
            learner.save(draft)
        records.append(learn())
        expected = flat(policy.model)
        learner.load(saved / step)
        experience = build_training_batch(
            groups, policy.logprob_model, reference, settings, 1.0, critic and critic.logprob_model
        )
        poisoned = replace(experience, advantages=experience.advantages * math.nan)
        whole = settings.model_copy(update={"minibatch_rows": 1000})
        skipped = update_policy(engine, poisoned, whole, LIMITS, 0)["skipped_steps"]
        replays.append((skipped, learn() == records[-1], torch.equal(flat(policy.model), expected)))
    moved = flat(policy.model) - start
    learner.close()
    return {"moved": moved, "records": records, "replays": replays}


def main(folder, names):
    chunked_logprobs._MIN_SLICE_WIDTH, chunked_logprobs.LOGITS_PER_SLICE["cpu"] = (
        64,
        4096,
    )  # So that ranks slice unequally.
    ranks = join(torch.device("cpu"), f"file://{folder}/meeting")
    results = {(name, z): run_case(folder, name, z, ranks) for name in names for z in (1, 2, 3)}
    torch.save(results, folder / f"rank-{ranks.rank}.pt")
    ranks.gather(None)


def alone(folder, name):
    return run_case(folder, name, 0, SINGLE_PROCESS)


if __name__ == "__main__":
    run_as_rank(main)
