"""The simple alternative to RL: more SFT on the warm start's own successful episodes.

Run it in a finished workspace. It starts from the same warm start, with the same tasks, checker and
compute as the RL stage, and selects its checkpoint on the same validation tasks. Each round samples
a group for some tasks, and clones one successful episode of each hard one (expert iteration).
"""

import argparse
import json
import math
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from trimtab import Episode, Group, Turn
from trimtab.episodes import mean, turns_of
from trimtab.models.weights import export
from trimtab.progress import ProgressCallback
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.training.engines.base import make_engine
from trimtab.training.sft import train_sft
from trimtab.training.shuffling import index_at
from trimtab.utils.files import read_jsonl, remove
from trimtab.utils.hashing import derive_seed
from trimtab.workspace import Workspace


def logprob(turn: Turn) -> float:
    return sum(turn.tokens.logprobs)


def success_rate(group: Group) -> float:
    return mean(episode.success for episode in group.episodes)


def best_success(group: Group) -> Episode | None:
    """Returns the group's likeliest successful episode in which every reply is valid."""
    wins = [each for each in group.episodes if each.success and all(t.valid for t in each.turns)]
    return max(wins, key=lambda episode: sum(map(logprob, episode.turns)), default=None)


def self_clone(context: Context, options: argparse.Namespace, scratch: Path) -> Path:
    """Trains until the CPU time is spent, and returns the best policy's folder."""
    build, settings = context.build, context.settings
    sft = settings.sft.model_copy(
        update={"learning_rate": options.learning_rate, "epochs": options.epochs}
    )
    policy, source = build.policy(best := context.workspace.model("sft")), build.episode_source()
    engine = make_engine(policy.logprob_model, sft, settings.compute)
    tasks, validation = context.tasks("train"), context.tasks("validation")
    started = time.process_time()
    best_score = build.evaluate(policy, validation, "warm start").success
    for number in count():
        positions = range(number * options.tasks, (number + 1) * options.tasks)
        chosen = [tasks[index_at(each, len(tasks), settings.seed)] for each in positions]
        seed = derive_seed(settings.seed, "self_cloning", number)
        actor = build.actor(policy, settings.rollout.temperature)
        groups = source.rollout(actor, chosen, settings.rl.group_size, seed)
        del actor  # The update needs the memory of its cache.
        hard = [group for group in groups if success_rate(group) <= options.max_success]
        wins = list(filter(None, map(best_success, hard)))
        # Like RL, it spends no compute on replies that the policy is already sure of.
        limit = math.log(settings.rl.max_reply_prob or 1)
        turns = [turn for turn in turns_of(wins) if logprob(turn) <= limit]
        if rows := list(map(policy.chat_tokenizer.row, turns)):
            train_sft(engine, rows, sft, seed, build.checkpoints("sft", scratch / "checkpoints"))
            remove(scratch / "checkpoints")
        score = build.evaluate(policy, validation, f"round {number}").success
        spent = time.process_time() - started
        print(f"Round {number}: {len(wins)} wins, validation {score:.1%}, {spent:.0f} CPU s.")
        if score >= best_score:
            best_score = score
            export(policy, best := scratch / "best")
        if spent >= options.cpu_seconds:
            break
    return best


def rl_cpu_seconds(workspace: Workspace) -> float:
    """Returns the RL stage's compute, if it ran on an idle machine with as many threads as now."""
    records = read_jsonl(workspace.reports / "rl.jsonl")
    phases = (v for record in records for k, v in record.items() if k.startswith("seconds_"))
    return sum(phases) * torch.get_num_threads()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-seconds", type=float, help="by default, those of the RL stage")
    parser.add_argument("--tasks", type=int, default=96, help="how many a round samples")
    parser.add_argument("--epochs", type=int, default=3, help="of SFT in each round")
    parser.add_argument(
        "--max-success", type=float, default=0.5, help="easier tasks are not cloned"
    )
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--tune", action="store_true", help="leave the test tasks alone")
    options, workspace = parser.parse_args(), Workspace.current()
    options.cpu_seconds = options.cpu_seconds or rl_cpu_seconds(workspace)
    with ProgressCallback() as progress, TemporaryDirectory() as scratch:
        context = Context("evaluate", workspace, load_settings(workspace.params), progress)
        best = self_clone(context, options, Path(scratch))
        if options.tune:
            return
        build, tasks = context.build, context.tasks("test")
        cloned, sft, rl = (
            build.evaluate(build.policy(folder), tasks, folder.name)
            for folder in (best, workspace.model("sft"), workspace.model("rl"))
        )
    results = {"sft": sft.success, "self_cloning": cloned.success, "rl": rl.success}
    gains = {
        "self_cloning_vs_sft": cloned.gain_over(sft),
        "rl_vs_self_cloning": rl.gain_over(cloned),
    }
    print(json.dumps(results | gains, indent=2))


if __name__ == "__main__":
    main()
