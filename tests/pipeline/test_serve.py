"""`trimtab serve`, with a real vLLM and OpenAI's own client."""

import json
import shutil

import httpx
import pytest
from openai import OpenAI

from helpers import ROOT, is_gone
from servers import free_port
from services import VLLM, VLLM_FLAGS, needs_vllm
from trimtab import Agent, ToolCall
from trimtab.chat.tool_calls import read_calls
from trimtab.datasets.storage import read_episodes
from trimtab.models.card import ModelCard
from trimtab.registry.promotion import force
from trimtab.registry.versions import register
from trimtab.tracking.store import open_store
from trimtab.utils.http import to_openai_message
from workspaces import call_here, edit, run_stages, started, wait_for

pytestmark = [pytest.mark.slow, needs_vllm]
NAME = "support-desk"
PIECES = ['<tool_call>\n{"name": "', '", "arguments": {"order": "', "}}\n</tool_call>"]


@pytest.fixture
def desk(tmp_path):
    """A small model that has learnt to call the support desk's tools."""
    call_here(tmp_path, "init", "desk")
    folder = shutil.copytree(ROOT / "examples/support_desk", tmp_path / "desk", dirs_exist_ok=True)
    shape = {"layers": 2, "width": 64, "heads": 2, "tokens": PIECES}
    edit(folder, "model", name="scratch", scratch=shape)
    edit(folder, "rollout", max_prompt_tokens=1536, max_reply_tokens=64)
    edit(folder, "sft", engine="torch", learning_rate=5e-3, epochs=12)
    edit(folder, "sampler", command=VLLM)
    run_stages(folder, "tasks", "collect", "validate_demos", "sft")
    return folder


def crown(folder, model):
    with open_store(folder / ".trimtab") as store:
        force(store, NAME, register(store, NAME, model, {}), "A test.")


def test_the_champion_calls_tools_on_its_own_prompts_and_the_server_follows(desk, tmp_path):
    crown(desk, model := desk / "models/sft")
    episode, agent = read_episodes(desk / "data/demos/episodes.parquet")[0], Agent.load(model)
    port, log = free_port(), tmp_path / "log.txt"
    flags = [
        f"--port={port}",
        "--follow=1",
        "--",
        *VLLM_FLAGS,
        "--dtype=float32",
        "--max-model-len=1600",
    ]
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

    def ask(turn):
        return client.chat.completions.create(
            model=NAME,
            messages=list(map(to_openai_message, turn.messages)),
            tools=list(turn.tools),
            temperature=0,
            max_tokens=64,
            extra_body={"return_token_ids": True},
        )

    def has_started(times):
        assert server.poll() is None, log.read_text()
        return log.read_text().count(f"Serving '{NAME}'") == times

    with started(desk, "trimtab", "serve", *flags) as server:
        wait_for(lambda: has_started(1), pause=0.3)
        answers = [ask(turn) for turn in episode.turns]
        for turn, answer in zip(episode.turns, answers, strict=True):
            assert tuple(answer.prompt_token_ids) == turn.tokens.prompt
        (made,) = (each.function for each in answers[1].choices[0].message.tool_calls)
        (expected,) = read_calls(agent.reply(episode.turns[1].messages))[1]
        assert ToolCall(made.name, json.loads(made.arguments)) == expected
        assert httpx.post(f"http://127.0.0.1:{port}/pause").status_code == 404
        first = client.models.list().data[0].root

        successor = shutil.copytree(model, tmp_path / "successor")
        ModelCard.read(model).model_copy(update={"key": "another"}).write(successor)
        crown(desk, successor)
        wait_for(lambda: has_started(2), pause=0.3)
        assert client.models.list().data[0].root != first

        family = server.children(recursive=True)
        server.terminate()
        assert server.wait(30) == 0
        wait_for(lambda: all(is_gone(each.pid) for each in family), seconds=20)
