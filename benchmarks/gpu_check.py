"""Checks bf16 training, the prefix tree, a short run that learns, and throughput, on all GPUs.

It downloads nothing and needs no MLOps library: only torch, transformers, DeepSpeed, pydantic,
httpx, tenacity, diskcache and ruamel.yaml.

    PYTHONPATH=components python benchmarks/gpu_check.py

Without a GPU it does the same on the CPU, and measures throughput on a far smaller model.
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from lake_run import LakeRun, first_and_last_success
from trimtab.chat.settings import PromptSettings
from trimtab.episodes import Row
from trimtab.inference.base import SamplingRequest
from trimtab.inference.local import local_sampler
from trimtab.models import scratch
from trimtab.models.devices import choose_device
from trimtab.models.logprobs import LogprobModel
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings
from trimtab.training.engines.base import make_engine
from trimtab.training.engines.process_group import join
from trimtab.training.settings import SFTSettings
from trimtab.training.sft import accumulate_gradients
from trimtab.utils.distributed import Ranks

HAS_GPU = torch.cuda.is_available()
# On a GPU the model has Qwen3-0.6B's shape, and on a CPU it is tiny.
WIDTH, LAYERS, HEADS, VOCABULARY = (1024, 28, 16, 151936) if HAS_GPU else (64, 2, 2, 1024)
GROUPS, PROMPT_TOKENS, REPLY_TOKENS = (4, 1024, 128) if HAS_GPU else (2, 64, 8)
CheckResult = tuple[bool, str]
"""Whether a check passed, and what it measured."""


def make_qwen(compute: ComputeSettings, ranks: Ranks) -> Policy:
    config = Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS // 2,
        head_dim=2 * WIDTH // HEADS,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with choose_device(compute):
        model = AutoModelForCausalLM.from_config(config)
    policy = Policy.of(model, scratch.build_tokenizer(""), PromptSettings(), compute)
    policy.logprob_model.ranks = ranks
    return policy


def make_rows(groups: int, size: int = 8) -> list[Row]:
    rng = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(VOCABULARY), k=count))

    prompts = [tokens(PROMPT_TOKENS) for _ in range(groups)]
    return [Row.of_turn(prompt, tokens(REPLY_TOKENS)) for prompt in prompts for _ in range(size)]


def tree_against_plain(ranks: Ranks, _: Path) -> CheckResult:
    passed, notes = True, []
    for precision, limit in (("fp32", 1e-3), ("bf16", 0.2)):
        policy, found = make_qwen(ComputeSettings(precision=precision), ranks), []
        for use_tree in (True, False):
            logp = LogprobModel(policy.model, use_tree, 0)(make_rows(1, 4)).logp
            grads = torch.autograd.grad(logp.mean(), list(policy.model.parameters()))
            found.append((logp.detach(), torch.cat([each.flatten().float() for each in grads])))
        (tree, tree_grad), (plain, plain_grad) = found
        gap = (tree - plain).abs().max().item()
        error = ((tree_grad - plain_grad).norm() / plain_grad.norm()).item()
        passed &= policy.logprob_model.use_tree and max(gap, error) < limit
        notes.append(f"{precision} log-probs within {gap:.1e} and gradients within {error:.1e}")
    return passed, "; ".join(notes)


def bf16_training(ranks: Ranks, _: Path) -> CheckResult:
    passed, notes, rows = True, [], make_rows(1)
    for zero, offload in ((1, "none"), (2, "optimizer"), (3, "none")):
        compute = ComputeSettings(
            precision="bf16", zero=zero, offload=offload, activation_checkpointing=True
        )
        engine = make_engine(make_qwen(compute, ranks).logprob_model, SFTSettings(), compute)
        losses = []
        for _ in range(4):
            losses.append(accumulate_gradients(engine, rows))
            engine.step(1e-4, 1.0)
        engine.close()
        passed &= losses[-1] < losses[0]
        notes.append(f"ZeRO-{zero}, offload {offload}: loss {losses[0]:.2f} to {losses[-1]:.2f}")
    return passed, "; ".join(notes)


def short_run(ranks: Ranks, folder: Path) -> CheckResult:
    run = LakeRun(folder, ComputeSettings(precision="bf16" if HAS_GPU else "fp32", zero=2), ranks)
    run.train_sft()
    before, after = first_and_last_success(run.train_rl(0, iterations=60))
    return after > before + 0.05, f"success on unseen tasks went from {before:.1%} to {after:.1%}"


def throughput(ranks: Ranks, _: Path) -> CheckResult:
    rows, rates = make_rows(GROUPS * ranks.size), {}
    for name, prefix_tree in (("tree", True), ("plain", False)):
        compute = ComputeSettings(precision="bf16", prefix_tree=prefix_tree, tokens_per_pass=8192)
        rates[name] = _reply_tokens_a_second(make_qwen(compute, ranks), rows)
    notes = (f"{name} trains {a:,.0f} and samples {b:,.0f}" for name, (a, b) in rates.items())
    return True, f"reply tokens a second, in groups of 8: {'; '.join(notes)}"


def _reply_tokens_a_second(policy: Policy, rows: list[Row]) -> tuple[float, float]:
    engine = make_engine(policy.logprob_model, SFTSettings(), policy.compute)
    ranks = policy.logprob_model.ranks
    local_rows = rows[: len(rows) // ranks.size]

    def train() -> int:
        accumulate_gradients(engine, rows)
        engine.step(1e-6, 1.0)  # Its result makes the CPU wait for the GPU.
        return len(rows) * REPLY_TOKENS

    def sample() -> int:
        requests = [
            SamplingRequest(row.ids[:PROMPT_TOKENS], seed) for seed, row in enumerate(local_rows)
        ]
        samples = local_sampler(policy).sample(requests, 1.0, REPLY_TOKENS)
        return sum(ranks.gather(sum(len(each.ids) for each in samples)))

    train()
    rates = _rate(train), _rate(sample)
    engine.close()
    return rates


def _rate(work: Callable[[], int]) -> float:
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def run_rank(rank: int, size: int, folder: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    ranks, failures = join(choose_device(ComputeSettings()), f"file://{folder}/ranks"), 0
    for check in (tree_against_plain, bf16_training, short_run, throughput):
        started, name = time.perf_counter(), check.__name__.replace("_", " ")
        passed, note = check(ranks, Path(folder))
        failures += not passed
        if ranks.is_main_process:
            took = f"({time.perf_counter() - started:.0f} s)"
            print(f"{'ok' if passed else 'FAILED':7}{name}: {note} {took}", flush=True)
    ranks.gather(None)
    torch.distributed.destroy_process_group()
    if failures:
        raise SystemExit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--processes", type=int, default=torch.cuda.device_count() or 1)
    processes = parser.parse_args().processes
    print(f"{processes} of {torch.cuda.get_device_name() if HAS_GPU else 'CPU'}", flush=True)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // processes)))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (processes, folder), processes)
