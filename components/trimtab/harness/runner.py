"""Runs a user's agent and its check, inside a worker process."""

import asyncio
import copy
import ctypes
import inspect
import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from tempfile import TemporaryFile
from typing import Any, SupportsFloat

import psutil

from trimtab.envs.agent import AgentSettings
from trimtab.episodes import Episode, Task
from trimtab.errors import EpisodeError, SettingsError
from trimtab.rollout.env_runner import EnvCall
from trimtab.rollout.rewards import RewardsByName, as_reward, call_functions
from trimtab.rollout.settings import RewardSettings
from trimtab.utils import plugins
from trimtab.utils.source_hash import imported_modules

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 0.2
_MAX_OUTPUT_BYTES = 16 << 20

# These libraries read no key on import, so workers can share one copy of them. Each comes with the
# modules that it would load on its first call.
_HTTP = ("httpcore", "httpcore2", "anyio._backends._asyncio")
_OPENAI = ("openai.resources.chat", "openai.resources.responses", *_HTTP)
_ANTHROPIC = ("anthropic.resources.messages", *_HTTP)
_SHARED_LIBRARIES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("openai", "agents", "langchain_openai"), _OPENAI),
    **dict.fromkeys(("anthropic", "langchain_anthropic"), _ANTHROPIC),
    **dict.fromkeys(("langchain", "langchain_core", "langgraph", "pydantic"), ()),
    **dict.fromkeys(("httpx", "requests", "numpy", "pandas"), ()),
    "pydantic_ai": ("pydantic_ai.models.openai", *_OPENAI),
}
_TRACING_OFF = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
}


@dataclass(frozen=True)
class RunResult:
    """How the agent ended. Its result stays in the worker, for the check."""

    crash: str | None
    leftovers: list[str]
    """The kinds of things that it left running, such as `processes`."""


@dataclass(frozen=True)
class Verdict:
    """What the check and the reward functions made of an episode."""

    success: bool
    rewards: Mapping[str, float]
    result: str
    """The agent's result, as a short text."""
    from_functions: RewardsByName = field(default_factory=dict)


@dataclass(frozen=True)
class AgentFactory:
    """Creates the `AgentRunner` of each worker. It is pickled and sent to the fork server."""

    settings: AgentSettings
    rewards: Mapping[str, RewardSettings]

    def prepare(self) -> None:
        """Imports the agent's libraries. The agent itself is imported once a worker has its key."""
        os.environ.update(_TRACING_OFF)
        references = filter(None, (self.settings.run, self.settings.check))
        for module in sorted({name for each in references for name in imported_modules(each)}):
            if (lazy := _SHARED_LIBRARIES.get(module.partition(".")[0])) is not None:
                for name in (module, *lazy):
                    with suppress(Exception):  # The agent's own import reports any real error.
                        import_module(name)

    def worker(self) -> "AgentRunner":
        return AgentRunner(self.settings, self.rewards)

    def before_kill(self, pid: int) -> None:
        """Kills a worker's descendants, which may have left its process group."""
        with suppress(psutil.Error):
            for process in psutil.Process(pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()


class AgentRunner:
    """Plays one episode at a time. `handle` calls its `load` once, then `run` and `check`."""

    def __init__(self, settings: AgentSettings, rewards: Mapping[str, RewardSettings]) -> None:
        self._settings, self._rewards = settings, rewards
        # One loop serves all episodes, since an async client's connections belong to their loop.
        self._event_loop = asyncio.new_event_loop()
        self._result: Any = None

    def handle(self, call: EnvCall) -> Any:
        try:
            return getattr(self, call.method)(*call.arguments)
        except (SettingsError, EpisodeError) as error:
            return type(error)(str(error))

    def load(self, url: str, key: str) -> None:
        """Points the providers' clients at the server, and then imports the user's code."""
        if sys.platform == "linux":  # Orphaned descendants become children, so they can be found.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._url = url
        os.environ.update(variables := client_environment(url, key))
        asyncio.set_event_loop(self._event_loop)
        _load_function(self._settings.run, "task")
        _load_function(self._settings.check, "task", "result")
        for reward in self._rewards.values():
            _load_function(reward.function, "task", reward.per)
        for name, value in variables.items():
            if value.startswith(url) and os.environ.get(name) != value:
                raise SettingsError(
                    f"Importing the agent changed {name}, so its calls would not reach the policy. "
                    "If it calls load_dotenv, leave out override=True."
                )
        self._own_threads, self._own_processes = set(threading.enumerate()), set(_descendants())

    def run(self, task: Task, key: str) -> RunResult:
        """Runs the agent on a task. A command calls the policy with `key`."""
        crash = None
        try:
            if self._settings.run:
                self._result = self._call(plugins.load(self._settings.run), _record(task))
            else:
                self._result = self._run_command(_record(task), key)
        except SettingsError:
            raise
        except BaseException as error:  # Also `sys.exit`, and a cancelled task.
            crash = _shorten(plugins.describe(error))
        return RunResult(crash, self._leftovers())

    def check(self, task: Task, episode: Episode | None) -> Verdict:
        """Checks the last result. If the episode is given, it also calls the reward functions."""
        try:
            value = self._result
            if self._settings.check:
                value = self._call(plugins.load(self._settings.check), _record(task), value)
            elif self._settings.command:
                value = json.loads(value or "null")
            success, rewards = self._read_rewards(value)
            verdict = Verdict(success, rewards, _shorten(repr(self._result)))
            if episode is None:
                return verdict
            episode = replace(episode, success=success, score=sum(rewards.values()))
            return replace(verdict, from_functions=call_functions(self._rewards, task, episode))
        except (Exception, SystemExit) as error:
            cause = _shorten(plugins.describe(error))
            check = self._settings.check or "without env.check, the result is the reward"
            raise EpisodeError(f"{cause}, on the result {self._result!r:.80} ({check})") from None

    def _read_rewards(self, value: Any) -> tuple[bool, dict[str, float]]:
        computed = {name for name, each in self._rewards.items() if each.function or each.judge}
        if value is None and computed and not self._settings.check:
            return False, {}
        if not isinstance(value, Mapping | SupportsFloat):
            wanted = "a bool, a number or a mapping of numbers"
            raise EpisodeError(f"the reward is {value!r:.80}, and should be {wanted}")
        if not isinstance(value, Mapping):
            reward = as_reward("env", value)
            is_bool = type(value).__name__ == "bool"  # NumPy has a bool of its own.
            return reward >= (1 if is_bool else self._settings.success_return), {"env": reward}
        rewards = {str(name): as_reward(name, each) for name, each in value.items()}
        if rewards.get("success") not in (0, 1):
            raise EpisodeError("a mapping of rewards needs a 'success' that is true or false")
        for name in rewards.keys() & computed:
            raise EpisodeError(f"both the check and `rewards` define '{name}'")
        return bool(rewards["success"]), rewards

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(*arguments)
        is_async = inspect.isawaitable(result)
        return self._event_loop.run_until_complete(result) if is_async else result

    def _run_command(self, record: dict[str, Any], key: str) -> str:
        command = shlex.split(self._settings.command or "")
        # These are files, since a leaked process would keep a pipe open.
        with TemporaryFile() as given, TemporaryFile() as output, TemporaryFile() as errors:
            given.write(json.dumps(record).encode() + b"\n")
            given.seek(0)
            environment = os.environ | client_environment(self._url, key)
            try:
                code = subprocess.call(
                    command, stdin=given, stdout=output, stderr=errors, env=environment
                )
            except OSError as error:
                raise SettingsError(f"env.command cannot start {command[0]}: {error}.") from None
            if code:
                errors.seek(max(0, errors.seek(0, os.SEEK_END) - 4096))
                last_lines = errors.read().decode(errors="replace").strip().splitlines()[-3:]
                raise EpisodeError(f"exit code {code}. {' '.join(last_lines)}")
            if output.seek(0, os.SEEK_END) > _MAX_OUTPUT_BYTES:
                raise EpisodeError(f"it printed more than {_MAX_OUTPUT_BYTES >> 20} MB")
            output.seek(0)
            return output.read().decode(errors="replace").strip()

    def _leftovers(self) -> list[str]:
        """Names what the episode left running, which could call the policy in the next one."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while True:
            found = {
                "asyncio tasks": asyncio.all_tasks(self._event_loop),
                "threads": set(filter(_is_busy, set(threading.enumerate()) - self._own_threads)),
                "processes": set(_descendants()) - self._own_processes,
            }
            if not any(found.values()) or time.monotonic() > deadline:
                return [kind for kind, each in found.items() if each]
            self._event_loop.run_until_complete(asyncio.sleep(0.01))


def client_environment(url: str, key: str) -> dict[str, str]:
    """Returns the variables through which the providers' clients find a server."""
    no_proxy = ",".join(filter(None, [os.getenv("no_proxy") or os.getenv("NO_PROXY"), "127.0.0.1"]))
    return {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), url),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), key),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), no_proxy),
    }


def _load_function(reference: str | None, *arguments: str) -> None:
    if reference is None:
        return
    try:
        inspect.signature(plugins.load(reference)).bind(*arguments)
    except TypeError as error:
        wanted = f"a function of ({', '.join(arguments)})"
        raise SettingsError(f"{reference} should be {wanted}: {error}.") from None


def _record(task: Task) -> dict[str, Any]:
    """Returns a fresh copy of the task's record, since an agent may change what it is given."""
    record = copy.deepcopy(dict(task.data))
    return record if record.get("id") not in (None, "") else record | {"id": task.id}


def _shorten(text: str) -> str:
    """Makes one line of a message. Its end, which has the place of an error, is kept."""
    line = " ".join(text.split())
    return line if len(line) <= 500 else f"{line[:350]} ... {line[-140:]}"


def _is_busy(thread: threading.Thread) -> bool:
    """Says whether a thread does anything but wait for a job in a thread pool."""
    frame = sys._current_frames().get(thread.ident or 0)
    if not frame or frame.f_code.co_name == "_worker":
        return False
    return not (frame.f_back and frame.f_back.f_code.co_qualname == "Queue.get")


def _descendants() -> list[psutil.Process]:
    try:  # This quick test usually saves the scan of all processes.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    running = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            running += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return running
