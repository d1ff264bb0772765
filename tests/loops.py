"""Drives the RL loop in this process."""

from helpers import PROMPT, weights_of
from trimtab.policy.model import Policy
from trimtab.policy.settings import ComputeSettings
from trimtab.reporting import Reporter
from trimtab.training.state import RlState


def finish(loop):
    state = loop.checkpoints.restore(loop.learner, RlState)
    loop.run(state)
    return state


def exported_weights(loop, state):
    return weights_of(Policy.load(loop.run(state), PROMPT, ComputeSettings(device="cpu")).model)


def untimed(state):
    records = [{k: v for k, v in r.items() if not k.startswith("seconds")} for r in state.records]
    return state.model_copy(update={"records": records})


class Crash(Reporter):
    """Raises at the nth thing that it is told."""

    def __init__(self, patience):
        self.patience = patience

    def record(self, *_):
        self.patience -= 1
        if not self.patience:
            raise KeyboardInterrupt

    episodes = record
