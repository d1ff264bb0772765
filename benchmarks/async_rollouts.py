"""Times RL with and without asynchronous rollouts, on a FrozenLake that waits 200 ms a step."""

import argparse
import tempfile
from pathlib import Path

from lake_run import SLOW_LAKE, LakeRun, first_and_last_success
from trimtab.models.settings import ComputeSettings

_PHASES = ("sync", "rollout", "diagnostics", "scoring", "update")


def main(iterations: int, seeds: list[int], bounds: list[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = LakeRun(Path(folder), ComputeSettings())
        run.train_sft()
        print("seed  bound  s/iteration  speed-up  largest lag  success before  after")
        for seed in seeds:
            seconds = {}
            for bound in (0, *bounds):
                state = run.train_rl(seed, SLOW_LAKE, iterations=iterations, max_staleness=bound)
                spent = (each[f"seconds_{phase}"] for each in state.records for phase in _PHASES)
                seconds[bound] = sum(spent) / state.iteration
                lag = max(each.get("policy_lag_max", 0) for each in state.records)
                before, after = first_and_last_success(state)
                print(
                    f"{seed:4} {bound:6} {seconds[bound]:12.2f} {seconds[0] / seconds[bound]:9.2f} "
                    f"{lag:12} {before:15.1%} {after:6.1%}",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--bounds", type=int, nargs="+", default=[1, 2])
    main(**vars(parser.parse_args()))
