"""Builds sources and servers for the tests of users' agents."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from trimtab.build import Builder
from trimtab.callbacks import NO_CALLBACK
from trimtab.chat.settings import PromptSettings
from trimtab.models import scratch
from trimtab.models.policy import Policy
from trimtab.models.settings import Architecture, ComputeSettings
from trimtab.serving.batching import Batcher
from trimtab.serving.chat_model import ChatModel
from trimtab.serving.deployment import DeployedSession, ReplyLimits
from trimtab.serving.server import ApiServer
from trimtab.settings import Settings

TOOLS = PromptSettings(format="tools")
BEHAVIOURS = Path(__file__).parent / "agents/behaviours.py"


def small_policy(words="", tokens=()):
    """Builds a random model, with one token for each of the words and strings."""
    tokenizer = scratch.build_tokenizer(words, tokens)
    model = scratch.build_model(Architecture(layers=1, width=32, heads=2), tokenizer, 0)
    return Policy.of(model, tokenizer, TOOLS, ComputeSettings(device="cpu"))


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
