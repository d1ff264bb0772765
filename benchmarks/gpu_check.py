"""Checks the GPU path's kernels, bf16 training and a short run on all GPUs, and times it on one.

It downloads nothing and needs no MLOps library: only torch, transformers, peft, DeepSpeed,
pydantic, httpx, tenacity, diskcache and ruamel.yaml.

    PYTHONPATH=components python benchmarks/gpu_check.py

Without a GPU it does the same on the CPU, with a far smaller model and no GPU kernels.
"""

import argparse
import os
import random
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from multiprocessing import get_context
from pathlib import Path

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

import bench
from families import FAMILIES
from lake_run import LakeRun, first_and_last_success
from speed.random_models import DEVICE, random_qwen3, synchronize
from speed.workloads import GPU_WORKLOADS, Workload
from trimtab.callbacks import MessageList
from trimtab.chat.settings import PromptSettings
from trimtab.episodes import Row
from trimtab.inference.base import SamplingRequest
from trimtab.inference.local import local_sampler
from trimtab.inference.prefix_cache import PrefixCacheSampler
from trimtab.models import scratch
from trimtab.models.logprobs import LogprobModel
from trimtab.models.lora import add_adapters
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings, LoraSettings
from trimtab.models.weights import export
from trimtab.training.engines.base import make_engine
from trimtab.training.engines.process_group import join
from trimtab.training.settings import SFTSettings
from trimtab.training.sft import accumulate_gradients
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks

HAS_GPU = DEVICE == "cuda"
SIZE, GROUPS, PROMPT_TOKENS, REPLY_TOKENS = ("0.6B", 16, 1200, 64) if HAS_GPU else ("toy", 2, 60, 8)
CHECKED_FAMILIES = ("Qwen3", "Gemma 2", "Qwen3-MoE", "Qwen3.5")
CheckResult = tuple[bool, str]
"""Whether a check passed, and what it measured."""
MESSAGES = MessageList()


def make_policy(model: PreTrainedModel, ranks: Ranks = SINGLE_PROCESS, **compute: object) -> Policy:
    tokenizer = scratch.build_tokenizer("")
    policy = Policy.of(model, tokenizer, PromptSettings(), ComputeSettings(**compute), MESSAGES)
    policy.logprob_model.ranks, policy.chat_tokenizer.stop_ids = ranks, frozenset()
    return policy


def make_rows(groups: int, size: int = 8, prompt: int = PROMPT_TOKENS, seed: int = 0) -> list[Row]:
    """Returns groups of rows. Five sixths of a prompt are common to all groups."""
    rng = random.Random(seed)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(4, 300), k=count))

    common = tokens(prompt * 5 // 6)
    prompts = [common + tokens(prompt // 6) for _ in range(groups)]
    return [Row.of_turn(ids, tokens(REPLY_TOKENS)) for ids in prompts for _ in range(size)]


def requests_for(rows: list[Row]) -> list[SamplingRequest]:
    return [SamplingRequest(row.ids[:-REPLY_TOKENS], seed) for seed, row in enumerate(rows)]


def compare_with_padded(policy: Policy, limit: float) -> CheckResult:
    """Compares the trainer and the sampler with transformers' own forward pass."""
    rows, padded = make_rows(2, 2, 420), LogprobModel(policy.model, False, 2048)
    weights, found = [each for each in policy.model.parameters() if each.requires_grad], []
    for logprob_model in (policy.logprob_model, padded):
        logp = logprob_model(rows).logp
        grads = torch.autograd.grad(logp.mean(), weights, materialize_grads=True)
        found.append((logp.detach(), torch.cat([each.flatten() for each in grads]).float()))
    (logp, grad), (padded_logp, padded_grad) = found
    sampler = local_sampler(policy)
    replies = sampler.sample(requests := requests_for(rows), 0.7, REPLY_TOKENS)
    sampled = [Row.of_turn(a.prompt, b.ids) for a, b in zip(requests, replies, strict=True)]
    reported = logp.new_tensor([each.logprobs for each in replies])
    errors = {
        "log-probs": (logp - padded_logp).abs().mean(),
        "gradient": (grad - padded_grad).norm() / padded_grad.norm(),
        type(sampler).__name__: (reported - padded.compute_logprobs(sampled, 0.7).logp)
        .abs()
        .mean(),
    }
    note = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    return all(error < limit for error in errors.values()), note


def kernels(*_: object) -> CheckResult:
    policy = make_policy(random_qwen3(SIZE))
    passed, note = compare_with_padded(policy, 0.25 if HAS_GPU else 1e-3)
    return passed and not MESSAGES.texts, f"errors in {policy.compute.precision}: {note}"


def check_family(name: str, precision: str = "fp32") -> CheckResult:
    MESSAGES.texts, limit = [], 1e-3 if precision == "fp32" else 0.25
    try:
        policy = make_policy(FAMILIES[name](), precision=precision)
        passed, note = compare_with_padded(policy, limit)
        with tempfile.TemporaryDirectory() as folder:
            export(policy, Path(folder) / "model")  # It raises unless the reloaded model agrees.
    except Exception:
        return False, f"{name}: {traceback.format_exc()}"
    # Experts may rule out CUDA graphs, but any other fallback leaves a kernel unchecked.
    passed &= all("padded path" in each or "CUDA graphs" in each for each in MESSAGES.texts)
    return passed, " ".join([f"{name} in {precision}: {note}.", *MESSAGES.texts])


def bf16_training(ranks: Ranks, _: Path) -> CheckResult:
    passed, notes, rows = True, [], make_rows(1)
    for zero, offload, lora in ((1, "none", True), (2, "optimizer", False), (3, "none", False)):
        options = {"zero": zero, "offload": offload, "activation_checkpointing": True}
        policy = make_policy(random_qwen3(SIZE), ranks, precision="bf16", **options)
        if lora:
            add_adapters(policy.model, LoraSettings(), 0)
        with closing(make_engine(policy.logprob_model, SFTSettings(), policy.compute)) as engine:
            losses = []
            for _ in range(3):
                losses.append(accumulate_gradients(engine, rows))
                engine.step(1e-4, 1.0)
        passed &= losses[-1] < losses[0]
        name = f"ZeRO-{zero}, offload {offload}{', LoRA' * lora}"
        notes.append(f"{name}: loss {losses[0]:.2f} to {losses[-1]:.2f}")
    return passed and not MESSAGES.texts, "; ".join(notes)


def out_of_memory(ranks: Ranks, _: Path) -> CheckResult:
    """Allows PyTorch so little memory that a pass cannot fit, and compares the gradient's norm."""
    if not HAS_GPU:
        return True, "it needs a GPU"
    policy, norms = make_policy(random_qwen3(SIZE), ranks, tokens_per_pass=16384), []
    total, rows = torch.cuda.mem_get_info()[1], make_rows(GROUPS * ranks.size)
    with closing(make_engine(policy.logprob_model, SFTSettings(), policy.compute)) as engine:
        for is_limited in (False, True):
            if is_limited:
                torch.cuda.empty_cache()
                allowed = torch.cuda.memory_reserved() + 6e9
                torch.cuda.set_per_process_memory_fraction(allowed / total)
            accumulate_gradients(engine, rows)
            norms.append(engine.step(0.0, 1.0))
    torch.cuda.set_per_process_memory_fraction(1.0)
    tokens = policy.logprob_model.tokens_per_pass
    note = f"passes shrank to {tokens:,} tokens; gradient norm {norms[0]:.4g}, then {norms[1]:.4g}"
    return tokens < 16384 and abs(norms[1] / norms[0] - 1) < 0.02, note


def short_run(ranks: Ranks, folder: Path) -> CheckResult:
    run = LakeRun(folder, ComputeSettings(zero=2), ranks, MESSAGES)
    run.train_sft()
    before, after = first_and_last_success(run.train_rl(0, iterations=60))
    return after > before + 0.05, f"success on unseen tasks went from {before:.1%} to {after:.1%}"


def samplers(*_: object) -> CheckResult:
    policy = make_policy(random_qwen3(SIZE))
    stock, own = random_qwen3(SIZE, policy.model.dtype).eval(), local_sampler(policy)
    config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=REPLY_TOKENS, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=64 * GROUPS, return_logprobs=True)

    def continuous_batching(requests: list[SamplingRequest]) -> object:
        prompts = [list(each.prompt) for each in requests]
        options = {"persistent_manager": True, "warmup": False, "progress_bar": False}
        return stock.generate_batch(prompts, config, batching, **options)

    reference = PrefixCacheSampler(policy)
    rates = {
        "Trimtab": _tokens_a_second(lambda requests: own.sample(requests, 1.0, REPLY_TOKENS)),
        "its reference path": _tokens_a_second(lambda r: reference.sample(r, 1.0, REPLY_TOKENS)),
        "transformers' continuous batching": _tokens_a_second(continuous_batching),
    }
    stock.destroy_cached_continuous_batching_manager()
    return True, "reply tokens a second: " + ", ".join(f"{k} {v:,.0f}" for k, v in rates.items())


def _tokens_a_second(sample: Callable[[list[SamplingRequest]], object]) -> float:
    for seed in range(2):  # The first is a warm-up.
        requests, started = requests_for(make_rows(GROUPS, seed=seed)), time.perf_counter()
        sample(requests)
        synchronize()
    return len(requests) * REPLY_TOKENS / (time.perf_counter() - started)


def iteration(*_: object) -> CheckResult:
    work = GPU_WORKLOADS["multiturn"] if HAS_GPU else Workload(2, 4, 20, 8, 4, turns=2)
    own, machine = bench.ours(work, qwen3=SIZE), bench.measured("machine", device=DEVICE)
    phases = ("rollout", "scoring", "update")
    times = ", ".join(f"{name} {bench.typical(own, f'seconds_{name}'):.2f}" for name in phases)
    note = f"{bench.typical(own):.2f} s ({times}) in {own['peak_gb']:.1f} GB, with the update at "
    note += f"{bench.update_share(own, machine):.0%} of {machine['gflops']:,.0f} GFLOP/s"
    return not own["messages"], " ".join([note, *own["messages"]])


SIDE_BY_SIDE, TIMED = (
    ([kernels, out_of_memory], [bf16_training], [short_run]),
    [samplers, iteration],
)
"""Most of a check's time goes to compiling, so those that time nothing run at once."""
CHECKS = {check.__name__: check for check in chain(*SIDE_BY_SIDE, TIMED)}


def report(name: str, passed: bool, note: str) -> None:
    print(f"{'ok' if passed else 'FAILED':7}{name.replace('_', ' ')}: {note}", flush=True)


def run_rank(rank: int, size: int, folder: str, names: list[str]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    ranks, failures = join(torch.device(DEVICE), f"file://{folder}/ranks"), 0
    for name in names:
        started, MESSAGES.texts = time.perf_counter(), []
        try:
            passed, note = CHECKS[name](ranks, Path(folder))
        except Exception:  # The other checks still have something to say.
            passed, note = False, traceback.format_exc()
        failures += not passed
        if ranks.is_main_process:
            took = f"({time.perf_counter() - started:.0f} s)"
            report(name, passed, " ".join([note, took, *MESSAGES.texts]))
    ranks.gather(None)
    torch.distributed.destroy_process_group()
    if failures:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--processes", type=int, default=torch.cuda.device_count() or 1)
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=CHECKED_FAMILIES)
    arguments, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    processes = arguments.processes
    print(f"{processes} of {torch.cuda.get_device_name() if HAS_GPU else 'CPU'}", flush=True)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // processes)))

    def run(checks: list[Callable[..., CheckResult]], size: int = processes) -> bool:
        if not (names := [each.__name__ for each in checks if each.__name__ in arguments.checks]):
            return True
        with tempfile.TemporaryDirectory() as folder:
            try:
                torch.multiprocessing.spawn(run_rank, (size, folder, names), size)
            except torch.multiprocessing.ProcessExitedException:
                return False
        return True

    with (
        ProcessPoolExecutor(max(1, cores // 4), get_context("spawn")) as workers,
        ThreadPoolExecutor(len(SIDE_BY_SIDE) if HAS_GPU else 1) as threads,
    ):
        precisions = ["bf16" if "MoE" in name else "fp32" for name in arguments.families]
        families = workers.map(check_family, arguments.families, precisions)
        results = list(threads.map(run, SIDE_BY_SIDE))
        for passed, note in families:
            report("errors", passed, note)
            results.append(passed)
    raise SystemExit(not all([*results, run(TIMED, 1)]))


if __name__ == "__main__":
    main()
