"""What an RL run remembers."""

from typing import Any

from pydantic import BaseModel

from trimtab.algorithms.switches import SwitchState
from trimtab.stability.events import Event
from trimtab.stability.guard import GuardState
from trimtab.stability.standing import Standing

Record = dict[str, Any]


class RlState(BaseModel):
    """With the weights and the optimiser, all that a run needs to go on as if never stopped."""

    iteration: int = 0
    """How many iterations are finished, which is also the policy's version."""
    reviewed: int = 0
    """How many the guard has judged: one fewer, if the sampler was lost while it validated."""
    task_cursor: int = 0
    env_steps: int = 0
    best: Standing = Standing(iteration=0, by_task={})
    """Of the policy that is to be exported."""
    switches: SwitchState = SwitchState()
    switches_at_anchor: SwitchState = SwitchState()
    guard: GuardState = GuardState()
    ending: Event | None = None
    """Why the run is over, unless it simply spent its budget."""
    records: list[Record] = []
    observations: set[int] = set()
