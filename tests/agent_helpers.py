"""Builds sources and servers for the tests of users' agents."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from trimtab.build import Builder
from trimtab.callbacks import NO_CALLBACK
from trimtab.chat.settings import PromptSettings
from trimtab.serving.batching import Batcher
from trimtab.serving.chat_model import ChatModel
from trimtab.serving.deployment import DeployedSession, ReplyLimits
from trimtab.serving.server import ApiServer
from trimtab.settings import Settings

TOOLS = PromptSettings(format="tools")


def agent_builder(folder, env, callback=NO_CALLBACK, **sections):
    env = {"name": "agent", "tasks": "unused.jsonl", **env}
    defaults = {"model": {"name": "scratch"}, "compute": {"device": "cpu"}}
    return Builder(Settings(env=env, **defaults | sections), folder, callback)


@contextmanager
def served(actor, max_prompt_tokens=2000, log=print):
    """Yields the address of the three APIs, as `trimtab serve` runs them."""
    model = ChatModel(Batcher(actor, ThreadPoolExecutor(1)), TOOLS, max_prompt_tokens)
    session = DeployedSession(model, "policy", {}, None, ReplyLimits(4000, 100), log)
    with closing(ApiServer(lambda _: session)) as server:
        yield server.url
