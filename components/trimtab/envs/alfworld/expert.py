"""Wraps ALFWorld's hand-coded expert, which has to search the room as the model does."""

import random
import re
from pathlib import Path
from typing import Any

from trimtab.errors import SettingsError

_OLD_PUT = re.compile(r"^put (.+) in/on (.+)$")
_MAX_STEPS = 200


class Expert:
    """Chooses the expert's actions for one game. It must be called at every step from the first."""

    def __init__(self, game: Path, seed: int) -> None:
        from alfworld.agents.expert import HandCodedTWAgent

        if not game.with_name("traj_data.json").exists():
            raise SettingsError(f"ALFWorld's expert needs the traj_data.json beside {game}.")
        self._agent = HandCodedTWAgent(max_steps=_MAX_STEPS)
        self._agent.reset(str(game))
        self._rng = random.Random(seed)

    def next_action(self, state: Any, facts: list[Any], last_action: str) -> str | None:
        """Returns the expert's next command, or None if it has failed or run out of steps."""
        from alfworld.agents.expert import HandCodedAgentFailed, HandCodedAgentTimeout

        if not last_action:
            self._agent.observe(state["feedback"])
            return "look"
        # The agent knows only the new grammar, and uses Python's global random generator.
        commands = {_in_new_grammar(command): command for command in state["admissible_commands"]}
        observation = {
            "feedback": state["feedback"],
            "facts": facts,
            "admissible_commands": [*commands],
        }
        global_state = random.getstate()
        random.seed(self._rng.random())
        try:
            action = self._agent.act(observation, 0, False, _in_new_grammar(last_action))
        except (HandCodedAgentFailed, HandCodedAgentTimeout):
            return None
        finally:
            random.setstate(global_state)
        return str(commands.get(action, "look"))


def _in_new_grammar(command: str) -> str:
    return _OLD_PUT.sub(r"move \1 to \2", command)
