"""Which turns count as acting on the same state."""

from dataclasses import replace

import pytest

from helpers import DESK, DESK_TASK, LIMITS, rollouts_for, scripted, tagged
from trimtab import Environment, EnvSettings, Observation, Step, Task, ToolCall
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import calls_message, result_message, write_calls
from trimtab.datasets.settings import TaskSettings
from trimtab.envs.checker import Checker
from trimtab.harness.recorder import _state_key
from trimtab.rollout.groups import initial_states
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.settings import WorkerSettings
from trimtab.rollout.source import ActorRequest
from trimtab.utils.hashing import digest

TASK = Task.of(number=0)
TOOLS = PromptSettings(format="tools")
TOLERANT = LIMITS.model_copy(update={"max_error_share": 1.0})


class Counter(Environment):
    instructions, in_process = "Count to three.", True

    def reset(self, task, seed):
        self.total = 0
        return Observation("Start.")

    def step(self, action):
        self.total += action == "up"
        return Step(
            Observation("OK" if action == "up" else "Nothing happens."), done=self.total > 2
        )

    def expert_action(self):
        return "up"


class KeyedCounter(Counter):
    def identify_state(self):
        return self.total


class Adder(Counter):
    def tools(self):
        return [self.add]

    def add(self, amounts: dict[str, int]) -> dict[str, int]:
        """Adds the amounts."""
        self.total += sum(amounts.values())
        return amounts


class KeyedAdder(Adder, KeyedCounter):
    pass


def rollouts_of(kind):
    prompt = TOOLS if kind.reply_format == "tools" else PromptSettings()
    return Rollouts(lambda: kind(EnvSettings(name="test")), prompt, TOLERANT)


def play(kind, *replies):
    return rollouts_of(kind).rollout_one(scripted(*replies, "The last turn."), TASK, 0)


def keys(kind, *replies):
    return [turn.state_key for turn in play(kind, *replies).turns]


def add(*amounts, text=""):
    return write_calls(text, [ToolCall("add", {"amounts": each}) for each in amounts])


def test_the_default_key_with_tools_follows_what_was_run_and_nothing_else():
    start, key = keys(Adder, add({"a": 1, "b": 0}))
    wordy = "<think>Hm.</think>" + add({"b": 0, "a": 1}, text="I will add.")
    unknown = write_calls("", [ToolCall("absent")])
    assert keys(Adder, "<tool_call>", unknown, wordy) == [start, start, start, key]
    assert keys(Adder, add({"a": 1}, {"b": 1}))[-1] == keys(Adder, add({"a": 1}), add({"b": 1}))[-1]
    others = {keys(Adder, *each)[-1] for each in ([add({"a": 2})], ["Hi"], ["Ho"], ["Hi", "Hi"])}
    assert len(others - {start, key}) == 4


def test_an_environment_names_its_state_whatever_its_tools_return():
    assert keys(KeyedAdder, add({"a": 2}), "Hi", add({"b": -2})) == ["0", "2", "2", "0"]
    assert keys(KeyedCounter, tagged("up"), tagged("jump")) == ["0", "1", "1"]


def test_a_state_that_json_cannot_hold_is_a_clear_error():
    kind = type("Bad", (Counter,), {"identify_state": lambda self: {1}})
    assert "identify_state() should return text" in play(kind).error


def test_the_support_desks_state_is_what_the_agent_has_found_out():
    wrong = write_calls("", [ToolCall("look_up", {"order": "none"})])
    actor = scripted("Hello.", "Its number?", wrong, "Bye.")
    turns = rollouts_for(DESK, TOOLS).rollout_one(actor, DESK_TASK, 0).turns
    assert turns[0].state_key == turns[1].state_key != turns[2].state_key == turns[3].state_key


@pytest.mark.parametrize(
    ("kind", "reply"), [(KeyedCounter, tagged("up")), (KeyedAdder, add({"a": 1}))]
)
def test_turns_stored_with_the_first_releases_keys_replay_and_get_the_new_keys(kind, reply):
    whole, old = play(kind, reply, reply), []
    for turn in whole.turns:
        key = turn.observation
        if old and kind.reply_format == "tools":
            key = digest([old[-1].state_key, list(old[-1].actions), key])
        old.append(replace(turn, state_key=key))
    ((start,),) = initial_states([TASK], 1, 0)
    wrong = (*old[:-1], replace(old[-1], state_key="another"))
    starts = [replace(start, turns=tuple(old)), replace(start, turns=wrong)]
    same, failed = rollouts_of(kind).rollout_from(scripted(), starts)
    assert same == whole
    assert "another prompt or state" in failed.error


def test_an_agents_key_ignores_how_a_call_and_its_result_were_written():
    def key(text, arguments, result, position=1):
        asked = calls_message(text, [ToolCall("add", arguments)], position)
        answer = result_message(asked["tool_calls"][0], result)
        messages = ({"role": "user", "content": "Add."}, asked, answer)
        return _state_key(
            ActorRequest(messages=messages, tools=(), admissible=None, seed=0, group=0)
        )

    plain = key("", {"a": 1, "b": 2}, '{"x": 1, "y": 2}')
    assert plain == key("I will add.", {"b": 2, "a": 1}, '{"y":2,"x":1}', position=7)
    assert plain != key("", {"a": 1, "b": 3}, '{"x": 1, "y": 2}')
    assert plain != key("", {"a": 1, "b": 2}, '{"x": 1, "y": 3}')


@pytest.mark.parametrize(
    ("kind", "warning"),
    [
        (Counter, "changed the key from 'Start.' to 'Nothing happens.'"),
        (type("Blind", (Counter,), {"identify_state": lambda self: 0}), "no action of the expert"),
        (Adder, "only equal histories"),
        (KeyedCounter, ""),
        (KeyedAdder, ""),
    ],
)
def test_the_checker_warns_of_false_and_useless_keys(kind, warning, tmp_path):
    (file := tmp_path / "tasks.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(99)))
    settings = EnvSettings(name="test", tasks=file)
    checker = Checker(
        lambda: kind(settings), rollouts_of(kind), TaskSettings(), WorkerSettings(), 4
    )
    *_, check = checker.run()
    assert (check.name, check.passed, check.is_warning) == ("state_keys", True, bool(warning))
    assert warning in check.note
