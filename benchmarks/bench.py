"""Compares Trimtab's speed with TRL's and with the machine's peak, into reports/bench.json.

`make bench` runs it. It takes the GPU's parts if there is a GPU, and otherwise the CPU's. Name
parts to run only those. Nothing else should be running.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from speed.workloads import GPU_WORKLOADS, WORKLOADS, Workload
from trimtab.utils.files import write_json

ROOT = Path(__file__).resolve().parents[1]
TRL_PYTHON = Path(os.environ.get("BENCH_TRL_PYTHON", ROOT / ".venv/trl/bin/python"))
ITERATIONS = 4
"""The first is a warm-up. Where each takes TRL long, there is one fewer."""
TRL_ROWS_PER_PASS = 8
"""This is TRL's default. The whole batch at once is no faster, and takes twice the memory."""
TRL_ROWS_ON_GPU = {"multiturn": 8, "long_replies": 32}
"""These come to about 13,000 tokens, which keeps a GPU busy and fits in 80 GB at 1.7B."""
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""Trimtab uses these allocator settings, so TRL gets them too."""
SMALL = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 3, "vocab_size": 1000, "max_position_embeddings": 8192}
"""The model is small so that the cost of packing and masks shows."""

Result = dict[str, Any]


def measured(module: str, python: Path | str = sys.executable, **arguments: Any) -> Result:
    paths = [ROOT / "benchmarks", ROOT / "components", os.environ.get("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    variables |= ALLOCATOR if python == TRL_PYTHON else {}
    printed = subprocess.check_output(
        [python, "-m", "speed", module, json.dumps(arguments)], env=os.environ | variables
    )
    return json.loads(printed.splitlines()[-1])


def ours(work: Workload, iterations: int = 4, **options: Any) -> Result:
    found = measured("our_side", shape=asdict(work), iterations=iterations, **options)
    assert found["tokens_sampled"] == found["tokens_trained"] == work.sampled_tokens
    return found


def typical(result: Result, key: str = "seconds") -> float:
    return median(result[key][1:] or result[key])


def trl(work: Workload, iterations: int, **options: Any) -> dict[str, Result]:
    """Measures TRL with each of its two samplers."""
    found = {
        sampler: measured(
            "trl_side",
            TRL_PYTHON,
            shape=asdict(work),
            iterations=iterations,
            continuous_batching=sampler != "generate",
            **options,
        )
        for sampler in ("generate", "continuous batching")
    }
    for each in found.values():
        assert each["tokens_sampled"] == each["tokens_trained"] == work.sampled_tokens
    return found


def compare(theirs: dict[str, Result], own: Result, machine: Result) -> tuple[Result, str]:
    """The ratio is against the faster of TRL's samplers."""
    ratio, share = min(map(typical, theirs.values())) / typical(own), update_share(own, machine)
    sides = {f"TRL with {name}": each for name, each in theirs.items()} | {"Trimtab": own}
    times = (f"{name} {typical(x):.2f} s, {x['peak_gb']:.2f} GB" for name, x in sides.items())
    text = f"{ratio:.2f}x  {'; '.join(times)}; {typical(own, 'tokens_distinct'):.0f} of "
    text += f"{theirs['generate']['tokens_rows']} tokens distinct; "
    text += f"update at {share:.0%} of {machine['gflops']:.0f} GFLOP/s"
    found = {"ratio": ratio, "trl": theirs, "trimtab": own, "machine": machine, "update": share}
    return found, " ".join([text, *own["messages"]])


def update_share(own: Result, machine: Result, is_lora: bool = False) -> float:
    """Returns the update's rate on distinct tokens, as a share of the machine's matrix rate."""
    forward, attention = typical(own, "forward_operations"), typical(own, "attention_operations")
    # A backward pass costs two forward ones, or one where a weight is frozen.
    operations = 2 * forward + attention if is_lora else 3 * forward
    return operations / typical(own, "seconds_update") / 1e9 / machine["gflops"]


def beside_trl(name: str) -> tuple[Result, str]:
    work = WORKLOADS[name]
    iterations = ITERATIONS - (work.turns > 1)
    theirs = trl(work, iterations, rows_per_pass=TRL_ROWS_PER_PASS, same_kernels=True)
    return compare(theirs, ours(work, iterations), measured("machine"))


def beside_trl_on_gpu(size: str, name: str) -> tuple[Result, str]:
    work = GPU_WORKLOADS[name]
    theirs = trl(work, ITERATIONS - 1, rows_per_pass=TRL_ROWS_ON_GPU[name], qwen3=size)
    return compare(theirs, ours(work, qwen3=size), measured("machine", device="cuda"))


def update_on_gpu(**rl: Any) -> tuple[Result, str]:
    own = ours(GPU_WORKLOADS["multiturn"], qwen3="4B", rl=rl)
    share = update_share(own, machine := measured("machine", device="cuda"), "lora" in rl)
    text = f"{share:.0%} of {machine['gflops']:.0f} GFLOP/s; "
    text += f"update {typical(own, 'seconds_update'):.2f} s, {own['peak_gb']:.1f} GB"
    return {"update": share, "trimtab": own, "machine": machine}, " ".join([text, *own["messages"]])


def sampo_shape() -> tuple[Result, str]:
    work = replace(WORKLOADS["multiturn"], history=False)
    # The padded path takes minutes, so its warm-up is negligible.
    tree, plain = ours(work), ours(work, 1, compute={"prefix_tree": False})
    ratio = typical(plain) / typical(tree)
    text = f"{ratio:.2f}x  plain {typical(plain):.1f} s, tree {typical(tree):.1f} s"
    return {"ratio": ratio, "plain": plain, "tree": tree}, text


def tenfold(name: str, field: str) -> tuple[Result, str]:
    work = WORKLOADS[name]
    larger = replace(work, **{field: 10 * getattr(work, field)})
    small = partial(ours, architecture=SMALL)
    one, ten = small(work), small(larger, 2)
    growth = {
        key: typical(ten, key) / typical(one, key)
        for key in ("seconds", "tokens_distinct", "keys_seen", "forward_operations")
    }
    text = "time {seconds:.1f}x, distinct tokens {tokens_distinct:.1f}x, ".format(**growth)
    text += "attention {keys_seen:.1f}x, all operations {forward_operations:.1f}x; ".format(
        **growth
    )
    text += f"{one['peak_gb']:.2f} to {ten['peak_gb']:.2f} GB"
    return {"growth": growth, "once": one, "tenfold": ten}, text


def vocabulary() -> tuple[Result, str]:
    small, large = (
        ours(WORKLOADS["multiturn"], 2, architecture=SMALL | {"vocab_size": size})
        for size in (1000, 150_000)
    )
    # Weights, their reference copy, the gradient and AdamW's two moments.
    weights = 5 * 4 * (large["parameters"] - small["parameters"]) / 2**30
    beyond = large["peak_gb"] - small["peak_gb"] - weights
    text = f"{small['peak_gb']:.2f} GB at 1k, {large['peak_gb']:.2f} GB at 150k, "
    text += f"{beyond:+.2f} beyond the weights and their state"
    return {"beyond_weights_gb": beyond, "small": small, "large": large}, text


def real_prompts(name: str, turns: int, **env: str) -> tuple[Result, str]:
    data = Path(os.environ.get(f"BENCH_{name.upper()}", ROOT / "data" / name))
    if not data.exists():
        return {}, f"skipped: `trimtab data fetch {name}`, or set BENCH_{name.upper()}"
    found = measured(
        "real_prompts", recipe=name, env={"data": str(data), **env}, group_size=4, turns=turns
    )
    ratio = found["plain_seconds"] / found["tree_seconds"]
    text = "plain {plain_seconds:.1f} s, tree {tree_seconds:.1f} s; ".format(**found)
    text += "{tokens_distinct} of {tokens} tokens distinct, in {rows} rows".format(**found)
    return {"ratio": ratio, **found}, f"{ratio:.2f}x  {text}"


def pictures() -> tuple[Result, str]:
    found = measured("pictures", group_size=8, turns=2)
    ratio = found["plain_cpu_seconds"] / found["tree_cpu_seconds"]
    text = "plain {plain_cpu_seconds:.1f}, tree {tree_cpu_seconds:.1f} CPU s; {tokens_distinct} of "
    text += "{tokens} tokens distinct, in {rows} rows; {pictures} pictures, encoded in "
    text += "{tower_cpu_seconds:.1f} CPU s"
    return {"ratio": ratio, **found}, f"{ratio:.2f}x  {text.format(**found)}"


def served_api() -> tuple[Result, str]:
    found = measured("served_api", rollouts=6)
    assert found["agent_calls"] == found["environment_calls"]
    served, direct = (typical(found, f"{side}_seconds") for side in ("agent", "environment"))
    text = f"{served / direct:.2f}x  served {served:.1f} s, environment {direct:.1f} s; "
    text += "first rollouts {agent_seconds[0]:.1f} and {environment_seconds[0]:.1f} s; "
    text += "{agent_tokens[0]} and {environment_tokens[0]} tokens"
    return {"ratio": served / direct, **found}, text.format(**found)


def overhead() -> tuple[Result, str]:
    found = measured("overhead", changes=[])
    text = "{share:.1%} of {seconds:.0f} s; with nothing to do, {idle_seconds:.1f} s"
    return found, text.format(**found)


PARTS: dict[str, Callable[[], tuple[Result, str]]] = {
    **{name: partial(beside_trl, name) for name in WORKLOADS},
    "sampo_shape": sampo_shape,
    "tenfold_groups": partial(tenfold, "shared", "groups"),
    "tenfold_turns": partial(tenfold, "multiturn", "turns"),
    "vocabulary": vocabulary,
    "alfworld": partial(real_prompts, "alfworld", 4),
    "webshop": partial(real_prompts, "webshop", 3, nouns="approximate"),
    "pictures": pictures,
    "served_api": served_api,
    "overhead": overhead,
}
GPU_PARTS: dict[str, Callable[[], tuple[Result, str]]] = {
    **{
        f"gpu_{size}_{name}": partial(beside_trl_on_gpu, size, name)
        for size in ("0.6B", "1.7B")
        for name in GPU_WORKLOADS
    },
    "gpu_4B_lora": partial(update_on_gpu, lora={}),
    "gpu_4B": update_on_gpu,
}
"""The last needs more than 80 GB, so it runs only when it is named."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts, has_gpu = PARTS | GPU_PARTS, torch.cuda.is_available()
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args().parts or ([*GPU_PARTS][:-1] if has_gpu else [*PARTS])
    if unknown := set(names) - parts.keys():
        parser.error(f"no part {unknown.pop()}. Choose from {', '.join(parts)}")
    if not has_gpu and (needy := set(names) & GPU_PARTS.keys()):
        parser.error(f"{min(needy)} needs a GPU, and PyTorch finds none")
    report, table = {}, []
    for name in names:
        report[name], line = parts[name]()
        table.append(f"{name:22} {line}")
        print(table[-1], file=sys.stderr)
        write_json(ROOT / "reports/bench.json", report)
    print("", *table, sep="\n")
