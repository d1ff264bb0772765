"""Drives the RL loop in this process."""

from helpers import PROMPT, weights_of
from trimtab.callbacks import Callback
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings


def finish(loop):
    loop.train()
    return loop.state


def exported_weights(loop):
    return weights_of(
        Policy.load(loop.guard.best_folder, PROMPT, ComputeSettings(device="cpu")).model
    )


def untimed(state):
    records = [{k: v for k, v in r.items() if not k.startswith("seconds")} for r in state.records]
    return state.model_copy(update={"records": records})


class Crash(Callback):
    """Raises at the nth thing that it is told."""

    def __init__(self, patience):
        self.patience = patience

    def on_log(self, *_):
        self.patience -= 1
        if not self.patience:
            raise KeyboardInterrupt

    on_episodes = on_log
