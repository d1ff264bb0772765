"""ALFWorld's hand-coded expert, which searches the room as a player must."""

import random
import re
from pathlib import Path
from typing import Any

from trimtab.errors import SettingsError

_OLD_PUT = re.compile(r"^put (.+) in/on (.+)$")
_MAX_STEPS = 200


class Expert:
    """It has to see every step from the first."""

    def __init__(self, game: Path, seed: int) -> None:
        from alfworld.agents.expert import HandCodedTWAgent

        if not game.with_name("traj_data.json").exists():
            raise SettingsError(f"ALFWorld's expert needs the traj_data.json beside {game}.")
        self._agent = HandCodedTWAgent(max_steps=_MAX_STEPS)
        self._agent.reset(str(game))
        self._luck = random.Random(seed)

    def advise(self, state: Any, facts: list[Any], last_action: str) -> str | None:
        from alfworld.agents.expert import HandCodedAgentFailed, HandCodedAgentTimeout

        if not last_action:
            self._agent.observe(state["feedback"])
            return "look"
        # It knows only the new grammar, and draws from Python's shared generator.
        commands = {_in_new_grammar(command): command for command in state["admissible_commands"]}
        seen = {"feedback": state["feedback"], "facts": facts, "admissible_commands": [*commands]}
        shared = random.getstate()
        random.seed(self._luck.random())
        try:
            action = self._agent.act(seen, 0, False, _in_new_grammar(last_action))
        except (HandCodedAgentFailed, HandCodedAgentTimeout):
            return None
        finally:
            random.setstate(shared)
        return str(commands.get(action, "look"))


def _in_new_grammar(command: str) -> str:
    return _OLD_PUT.sub(r"move \1 to \2", command)
