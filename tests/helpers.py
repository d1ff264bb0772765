"""Small real parts that many tests share."""

import gc
import gzip
import json
import os
import shutil
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from families import FAMILIES
from trimtab.chat.settings import PromptSettings
from trimtab.envs.frozenlake import FrozenLake, FrozenLakeSettings
from trimtab.envs.registry import EnvFactory
from trimtab.episodes import Episode, Group, StopReason, Task, Turn
from trimtab.models import scratch
from trimtab.models.policy import Policy
from trimtab.models.settings import Architecture, ComputeSettings
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.settings import RolloutSettings, WorkerSettings
from trimtab.rollout.source import FunctionActor, Reply
from trimtab.utils.files import cache_folder

ROOT = Path(__file__).parents[1]
PROMPT = PromptSettings(history=0, system="Lake")
LIMITS = RolloutSettings(max_turns=4, max_reply_tokens=8)
WORKERS = WorkerSettings()
DESK = {"name": f"{ROOT}/examples/support_desk/desk.py:SupportDesk"}
DESK_TASK = Task.of(order="A1", item="kettle", days_ago=3, opening="Refund, please.")


def shared_data(name):
    path = Path(os.environ.get("TRIMTAB_TEST_DATA", ROOT.parent / "shared/data")) / name
    if not path.exists():
        pytest.skip(f"{path} is absent: set TRIMTAB_TEST_DATA to the folder of test data")
    return path.resolve()


def make_tokenizer():
    return scratch.build_tokenizer("Lake left down right up")


def make_policy(seed=0, **compute):
    tokenizer = make_tokenizer()
    model = scratch.build_model(Architecture(layers=2, width=32, heads=2), tokenizer, seed)
    return Policy.of(model, tokenizer, PROMPT, ComputeSettings(device="cpu", **compute))


def make_lake(kind=FrozenLake, **settings):
    return kind(FrozenLakeSettings(name="frozenlake", **settings))


def make_rollouts(kind=FrozenLake, prompt=PROMPT, limits=LIMITS, **settings):
    return Rollouts(partial(make_lake, kind, **settings), prompt, limits)


def lake_tasks(count, **settings):
    return [task for task, _ in zip(make_lake(**settings).tasks(), range(count), strict=False)]


def lake_task(picture):
    rows = picture.split()
    (start,) = [[row, line.index("P")] for row, line in enumerate(rows) if "P" in line]
    return Task.of(lake="\n".join(rows).replace("P", "_"), start=start)


def always(text):
    """An actor that has one thing to say."""
    return FunctionActor(lambda requests: [Reply(text) for _ in requests])


def tagged(action):
    return f"<think></think><action>{action}</action>"


def make_episode(rewards, valid=None, states=None):
    turns = tuple(
        Turn((), state, state, "", (), {"env": reward}, bool(is_valid))
        for reward, is_valid, state in zip(
            rewards, valid or [1] * len(rewards), states or [""] * len(rewards), strict=True
        )
    )
    return Episode("task", turns, StopReason.DONE, sum(rewards) > 0, sum(rewards))


def make_group(returns, name="task"):
    return Group(Task(name, {}), tuple(make_episode([value]) for value in returns))


def gradient_of(model):
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return flat


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def scripted(*replies):
    """An actor for one episode, which gives up when it has said these."""
    left = iter(replies)
    return FunctionActor(
        lambda _: [StopReason.DONE if (text := next(left, None)) is None else Reply(text)]
    )


def make_env(**section):
    return EnvFactory(section)()


def rollouts_for(env, prompt=PROMPT, workers=WORKERS, endpoints=None, **limits):
    make = EnvFactory(env, endpoints or {})
    return Rollouts(make, prompt, LIMITS.model_copy(update=limits), workers)


def read_packed(path):
    text = gzip.decompress(path.read_bytes()).decode()
    is_lines = ".jsonl" in path.suffixes
    return [json.loads(line) for line in text.split("\n") if line] if is_lines else json.loads(text)


def webshop_settings():
    nouns = shared_data("webshop/reference/title_nouns.json.gz")
    return {"name": "webshop", "data": str(shared_data("webshop")), "nouns": str(nouns)}


@cache
def alfworld_folder(archive):
    if not find_spec("alfworld"):
        pytest.skip("ALFWorld is not installed: make extras")
    folder = cache_folder(f"unpacked/{archive}")
    subprocess.run(
        ["tar", "-xf", shared_data(f"alfworld/{archive}.tar.gz"), "-C", folder], check=True
    )
    return folder


def needs_bwrap():
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def family_policy(family, **compute):
    compute = ComputeSettings(device="cpu", **compute)
    return Policy.of(FAMILIES[family](), make_tokenizer(), PROMPT, compute)


class NoReadBack(TorchDispatchMode):
    """Fails on whatever would make the host wait for a GPU, inside its `with` block."""

    WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "bincount", "equal")

    def __enter__(self):
        self._patches = pytest.MonkeyPatch()
        for name in ("tolist", "cpu", "numpy"):  # These never reach the dispatcher on a CPU.
            self._patches.setattr(torch.Tensor, name, lambda *_, n=name: pytest.fail(f"{n}()"))
        return super().__enter__()

    def __exit__(self, *details):
        self._patches.undo()
        return super().__exit__(*details)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        assert not any(each in name for each in (*self.WAITING, "masked_scatter")), name
        if name.startswith(("index.", "index_put")):
            assert all(each is None or each.dtype != torch.bool for each in args[1]), name
        return function(*args, **(kwargs or {}))


def run_two_ranks(script, *arguments):
    """Runs a script of this folder as two ranks, which must both succeed."""
    paths = os.pathsep.join([str(ROOT / "benchmarks"), *filter(None, [os.getenv("PYTHONPATH")])])
    common = os.environ | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    command = [sys.executable, ROOT / "tests" / script, *arguments]
    ranks = [subprocess.Popen(command, env=common | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def run_as_rank(main):
    """Calls `main` with a folder and case names from the command line, and exits at once."""
    gc.freeze()  # DeepSpeed forces garbage collections, which need not scan the libraries.
    try:
        main(Path(sys.argv[1]), sys.argv[2:])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
