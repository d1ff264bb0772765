"""Compares Trimtab's speed with TRL's and with the machine's peak, into reports/bench.json.

`make bench` runs it. Name parts to run only those. Nothing else should be running.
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

from speed.workloads import WORKLOADS, Workload
from trimtab.utils.files import write_json

ROOT = Path(__file__).resolve().parents[1]
TRL_PYTHON = ROOT / ".venv/trl/bin/python"
ITERATIONS = 6
"""The first is a warm-up. `multiturn` runs only 4, since each takes TRL minutes."""
TRL_ROWS_PER_PASS = 8
"""This is TRL's default. The whole batch at once is no faster, and takes twice the memory."""
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""Trimtab uses these allocator settings, so TRL gets them too."""
SMALL = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 3, "vocab_size": 1000, "max_position_embeddings": 8192}
"""The model is small so that the cost of packing and masks shows."""

Result = dict[str, Any]


def measured(module: str, python: Path | str = sys.executable, **arguments: Any) -> Result:
    variables = {"PYTHONPATH": str(ROOT / "benchmarks")}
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


def beside_trl(name: str) -> tuple[Result, str]:
    work, rows = WORKLOADS[name], TRL_ROWS_PER_PASS
    iterations = 4 if work.turns > 1 else ITERATIONS
    theirs = measured(
        "trl_side", TRL_PYTHON, shape=asdict(work), iterations=iterations, rows_per_pass=rows
    )
    assert theirs["tokens_sampled"] == theirs["tokens_trained"] == work.sampled_tokens
    own, machine = ours(work, iterations), measured("machine")
    ratio = typical(theirs) / typical(own)
    rate = 3 * typical(own, "forward_operations") / typical(own, "seconds_update") / 1e9
    shares = {key: rate / machine[key] for key in ("gflops", "best_gflops")}
    text = (
        f"{ratio:.2f}x  TRL {typical(theirs):.1f} s, {theirs['peak_gb']:.2f} GB; "
        f"Trimtab {typical(own):.1f} s, {own['peak_gb']:.2f} GB; "
        f"{typical(own, 'tokens_distinct'):.0f} of {theirs['tokens_rows']} tokens distinct; "
        f"update at {shares['gflops']:.0%} of torch.mm's {machine['gflops']:.0f} GFLOP/s, "
        f"{shares['best_gflops']:.0%} of the best kernel's {machine['best_gflops']:.0f}"
    )
    return {
        "ratio": ratio,
        "trl": theirs,
        "trimtab": own,
        "machine": machine,
        "update": shares,
    }, text


def sampo_shape() -> tuple[Result, str]:
    work = replace(WORKLOADS["multiturn"], history=False)
    # The padded path takes minutes, so its warm-up is negligible.
    tree, plain = ours(work), ours(work, 1, compute={"prefix_tree": False})
    ratio = typical(plain) / typical(tree)
    text = f"{ratio:.2f}x  plain {typical(plain):.1f} s, tree {typical(tree):.1f} s"
    return {"ratio": ratio, "plain": plain, "tree": tree}, text


def tenfold(name: str, field: str, **compute: int) -> tuple[Result, str]:
    work = WORKLOADS[name]
    larger = replace(work, **{field: 10 * getattr(work, field)})
    small = partial(ours, architecture=SMALL, compute=compute)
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


def overhead() -> tuple[Result, str]:
    found = measured("overhead", changes=[])
    text = "{share:.1%} of {seconds:.0f} s; with nothing to do, {idle_seconds:.1f} s"
    return found, text.format(**found)


PARTS: dict[str, Callable[[], tuple[Result, str]]] = {
    **{name: partial(beside_trl, name) for name in WORKLOADS},
    "sampo_shape": sampo_shape,
    "tenfold_groups": partial(tenfold, "shared", "groups"),
    "tenfold_turns": partial(tenfold, "multiturn", "turns"),
    "tenfold_cached": partial(tenfold, "multiturn", "turns", cache_tokens=65536),
    "vocabulary": vocabulary,
    "alfworld": partial(real_prompts, "alfworld", 4),
    "webshop": partial(real_prompts, "webshop", 3, nouns="approximate"),
    "overhead": overhead,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        parser.error(f"no part {unknown.pop()}. Choose from {', '.join(PARTS)}")
    report, table = {}, []
    for name in names:
        report[name], line = PARTS[name]()
        table.append(f"{name:15} {line}")
        print(table[-1], file=sys.stderr)
        write_json(ROOT / "reports/bench.json", report)
    print("", *table, sep="\n")
