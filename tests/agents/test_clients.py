"""Real clients train a real model with the very ids that it sampled."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from agent_helpers import agent_builder, small_policy
from trimtab.chat.tool_calls import write_calls
from trimtab.episodes import Group, Row, StopReason, Task, ToolCall, episodes_of, turns_of
from trimtab.rollout.source import ActorWrapper, FunctionActor, Reply
from trimtab.tracking.failures import group_failures
from trimtab.tracking.stored_episodes import to_stored
from trimtab.tracking.transcripts import new_messages
from trimtab.training.batch import build_training_batch

CODE = Path(__file__).with_name("clients.py")
CLIENTS = ["openai_chat", "openai_responses", "anthropic_messages"]
CLIENTS += ["langgraph", "openai_agents", "pydantic_agent"]
CALL = write_calls("", [ToolCall("lookup", {"word": "ice"})])
THOUGHT = "<think>\nhm\n</think>\n\n"

each_client = pytest.mark.parametrize("client", CLIENTS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Counting(ActorWrapper):
    """Counts the tokens as the sampler gives them."""

    sampled = 0

    def __call__(self, requests):
        replies = self.actor(requests)
        Counting.sampled += sum(len(reply.tokens.reply) for reply in replies)
        return replies


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    env = {"run": f"{CODE}:run", "check": f"{CODE}:check"}
    sections = {"workers": {"episodes": 2}, "rollout": {"max_reply_tokens": 12}}
    with agent_builder(tmp_path_factory.mktemp("state"), env, **sections) as build:
        yield build


def task_for(client, stream):
    return Task.of(client=client, stream=stream, question="Ice?")


def call_then_answer(requests):
    """Thinks, and makes two calls at once, one of them with text that JSON must escape."""
    second = write_calls("", [ToolCall("lookup", {"word": 'é "x"\n'})])
    replies = {"user": f"{THOUGHT}{CALL}\n{second}", "tool": f"{THOUGHT}yes"}
    return [Reply(replies[request.messages[-1]["role"]]) for request in requests]


@each_client
@streamed_or_not
def test_every_client_gives_the_same_conversation(build, client, stream):
    actor = FunctionActor(call_then_answer)
    episode = build.episode_source().rollout_one(actor, task_for(client, stream), 0)

    assert (episode.error, episode.stop_reason, episode.success) == (None, StopReason.DONE, True)
    assert [turn.reward for turn in episode.turns] == [0, 1]
    assert [(each["role"], each["content"]) for each in episode.turns[1].messages] == [
        ("system", "Find the code."),
        ("user", "Ice?"),
        ("assistant", ""),
        ("tool", "code of ice"),
        ("tool", 'code of é "x"\n'),
    ]
    assert all(turn.valid and turn.train for turn in episode.turns)
    assert episode.turns[0].tools[0]["function"]["description"] == "Finds a code."


@each_client
def test_a_broken_tool_is_named_whether_or_not_the_client_catches_its_error(build, client):
    def call_twice(requests):
        replies = [CALL, CALL.replace("ice", "broken"), "no"]
        return [Reply(replies[len(request.messages) // 2 - 1]) for request in requests]

    task = task_for(client, False)
    episode = build.episode_source().rollout_one(FunctionActor(call_twice), task, 0)
    (stored,) = to_stored([Group(task, (episode,))], True, "rl")

    (failure,) = group_failures([stored])
    is_caught = client == "openai_agents"
    assert failure.key == ("tool_error:lookup" if is_caught else "agent_error:lookup")
    assert "“lookup”" in failure.title
    assert "1 of its 2 calls" in failure.evidence
    assert ("An error occurred" if is_caught else "the code book is down") in failure.example
    assert stored.is_scored
    assert stored.turns[0].calls[0].result == "code of ice"
    shown = [message["content"] for messages in new_messages(stored) for message in messages]
    assert shown == ["Find the code.", "Ice?"]


@pytest.fixture(scope="module")
def policy(build):
    """A small model that calls the tool, and then guesses between yes and no."""
    source, actor = build.episode_source(), FunctionActor(call_then_answer)
    words = "Find the code Tools name lookup description Finds parameters type object properties"
    words += " word string required title additional To use tool reply call arguments response"
    policy, rows = small_policy(words, [CALL, "yes", "no"]), []
    for client in CLIENTS:
        first, second = source.rollout_one(actor, task_for(client, False), 0).turns
        for turn, reply in ((first, CALL), (second, "yes"), (second, "no")):
            tokens = policy.chat_tokenizer.row(replace(turn, reply=reply))
            rows.append(tokens)
    optimizer = torch.optim.Adam(policy.model.parameters(), 1e-2)
    for _ in range(60):
        logp, _, mask = policy.logprob_model.forward(rows, 1.0)
        (-logp[mask].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return policy


@each_client
@streamed_or_not
def test_the_trainer_scores_exactly_the_sampled_tokens(build, policy, client, stream):
    Counting.sampled, actor = 0, Counting(build.actor(policy, 1.0))
    groups = build.episode_source().rollout(actor, [task_for(client, stream)], 4, 0)
    batch = build_training_batch(
        groups, policy.logprob_model, None, build.settings.rl.model_copy(update={"passes": 2}), 1.0
    )

    episodes = episodes_of(groups)
    assert len(episodes) == 4
    assert any(len(episode.turns) > 1 for episode in episodes), "no tool was called"
    assert batch.old_source == "trainer"
    assert batch.metrics()["sampler_gap"] < 1e-4
    assert batch.old.mask.sum() == Counting.sampled
    turns = turns_of(episodes)
    assert batch.sequences.rows == [Row.of_turn(t.tokens.prompt, t.tokens.reply) for t in turns]
