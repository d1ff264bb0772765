"""Defines ARLArena's maths environment, which mixes reasoning and Python as in SimpleTIR."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat

from trimtab.chat.markup import BOX, first_code_block, last_boxed
from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.envs.extras import library_version, require_extra
from trimtab.envs.maths.bubblewrap import Bubblewrap
from trimtab.envs.maths.grading import is_correct
from trimtab.envs.maths.problems import read_problem
from trimtab.envs.maths.sandbox import Limits, Result, Sandbox, SandboxFusion
from trimtab.episodes import Task
from trimtab.errors import EpisodeError, SettingsError
from trimtab.utils.settings import find_endpoint

_PRELUDE = 'def final_answer(answer):\n    print("\\\\boxed{" + str(answer) + "}")\n'
_MAX_OUTPUT_CHARACTERS = 512
_PROBE_SECONDS = 60


class MathsSettings(EnvSettings):
    sandbox: Literal["bubblewrap", "sandbox_fusion"] = "bubblewrap"
    """The sandbox that runs the code. A SandboxFusion server's URL is `endpoints.sandbox.url`."""
    seconds: PositiveFloat = 10.0
    """The time limit for one block of code, in seconds."""
    memory_mb: int = Field(default=1024, ge=64)
    """The memory limit for one block of code, in megabytes."""


class Maths(Environment):
    Settings = MathsSettings
    settings: MathsSettings
    reply_format = "code"
    instructions = (
        "Solve the problem step by step. You may write a complete Python script in a ```python "
        "block; what it prints comes back to you. Nothing is kept between scripts. Give the "
        "answer as \\boxed{answer}, or call final_answer in a script:\n"
        "```python\nfinal_answer(6 * 7)\n```"
    )

    def __init__(self, settings: MathsSettings) -> None:
        super().__init__(settings)
        require_extra("math", "math_verify")
        self.version = f"{self.version}+math-verify-{library_version('math-verify')}"

    def prepare(self) -> None:
        try:
            probe = self._sandbox(_PROBE_SECONDS).run(f"{_PRELUDE}final_answer(1 / 2)")
            if not is_correct(last_boxed(probe.stdout) or "", r"\frac{1}{2}"):
                raise EpisodeError(f"a test script gave {probe}")
        except EpisodeError as error:
            raise SettingsError(
                f"The model's code needs a sandbox, and {error}. Install bubblewrap (`apt install "
                "bubblewrap`) where user namespaces are allowed. Or start a SandboxFusion server, "
                "and set env.sandbox to sandbox_fusion and endpoints.sandbox.url to its address."
            ) from error

    def read_task(self, record: dict[str, Any]) -> Task | None:
        return read_problem(record)

    def reset(self, task: Task, seed: int) -> Observation:
        self._task = task
        return Observation(task.data["problem"])

    def step(self, action: str) -> Step:
        block, result = first_code_block(action), Result("", "")
        if block:
            result = self._sandbox(self.settings.seconds).run(_PRELUDE + block[0])
        observation = Observation(
            f"Code execution result: {_format_output(result)}" if block else ""
        )
        # A \boxed{} inside the code counts only if the code prints it.
        reply_text = action[: block[1]].replace(block[0], "", 1) if block else action
        if BOX not in reply_text + result.stdout:
            return Step(observation, void=not block)
        won = is_correct(last_boxed(reply_text + result.stdout) or "", self._task.data["answer"])
        return Step(observation, float(won), done=True, success=won)

    def expert_action(self) -> str | None:
        """Returns the reference solution, if the task file has one."""
        return self._task.data["solution"] or None

    def _sandbox(self, seconds: float) -> Sandbox:
        limits = Limits(seconds, self.settings.memory_mb)
        if self.settings.sandbox == "bubblewrap":
            return Bubblewrap(limits)
        return SandboxFusion(find_endpoint(self.endpoints, "sandbox"), limits)


def _format_output(result: Result) -> str:
    if result.timed_out:
        return "TimeoutError: the script ran out of time"
    text, half = (
        result.stderr.strip().rpartition("\n")[2] or result.stdout,
        _MAX_OUTPUT_CHARACTERS // 2,
    )
    text = text.rstrip("\n")
    return text if len(text) <= _MAX_OUTPUT_CHARACTERS else f"{text[:half]}...{text[-half:]}"
