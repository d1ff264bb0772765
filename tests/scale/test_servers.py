"""How episodes meet servers, and servers that fail. Stand-ins here only inject the faults."""

import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from helpers import ROOT, make_policy, rollouts_for, tagged
from servers import free_port, serving
from trimtab.episodes import Task
from trimtab.errors import SettingsError, TransientError
from trimtab.inference.settings import SamplerSettings
from trimtab.inference.vllm.client import VllmClient
from trimtab.inference.vllm.pool import ServerPool
from trimtab.inference.vllm.sampler import VllmSampler, WeightUpdateLock
from trimtab.rollout.settings import WorkerSettings
from trimtab.rollout.source import FunctionActor, Reply
from trimtab.utils.distributed import SINGLE_PROCESS

MODELS = {"data": [{"id": "policy", "max_model_len": 64}]}


@pytest.mark.parametrize("enabled", [True, False])
def test_an_episode_does_not_wait_for_anothers_reply(enabled):
    fast_is_done = threading.Event()

    def reply(requests):
        ((*_, seen),) = (request.messages for request in requests)
        if "fast 2" in seen["content"]:
            fast_is_done.set()
        if "slow" in seen["content"]:
            assert fast_is_done.wait(30)
        return [Reply(tagged("go"))]

    actor = FunctionActor(reply, concurrency=4)
    faulty = {"name": f"{ROOT}/tests/faulty.py:Faulty"}
    rollouts = rollouts_for(faulty, workers=WorkerSettings(enabled=enabled))
    groups = rollouts.rollout(actor, [Task.of(name="slow"), Task.of(name="fast")], 1, 0)
    assert [len(group.episodes[0].turns) for group in groups] == [3, 3]


def test_a_group_keeps_to_one_server_and_groups_are_spread_evenly():
    pool = SimpleNamespace(settings=SamplerSettings(), clients="abc")
    sampler = VllmSampler(pool, make_policy(), 64)
    groups = [30, 60, 90, 30, 12, 90, 15, 18, 60]
    assert "".join(map(sampler._client_for, groups)) == "abcaacbcb"


def test_a_sync_waits_for_the_requests_under_way_and_holds_back_new_ones():
    lock, order = WeightUpdateLock(), []

    def within(context, name):
        with context():
            order.append(name)

    with lock.sampling():
        (sync := threading.Thread(target=within, args=(lock.updating, "sync"))).start()
        while not lock._is_updating:
            time.sleep(0.001)
        (late := threading.Thread(target=within, args=(lock.sampling, "late"))).start()
        order.append("early")
    sync.join()
    late.join()
    assert order == ["early", "sync", "late"]


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        (lambda _: time.sleep(1) or {}, TransientError, "gave no answer within 0.2 s"),
        (lambda _: (500, {"error": "EngineDeadError"}), TransientError, "500.*EngineDeadError"),
        (lambda _: (404, {}), SettingsError, "VLLM_SERVER_DEV_MODE=1"),
        (lambda _: b"<html>", SettingsError, "Is it vLLM"),
    ],
)
def test_a_failing_server_is_named(tmp_path, answer, kind, message):
    with serving(answer) as server, pytest.raises(kind, match=f"{server.url}.*{message}"):
        VllmClient(server.url, 0.2).reload(tmp_path)


def load(folder, longest=64, **settings):
    settings = SamplerSettings(engine="vllm", **settings)
    with closing(ServerPool(settings, longest, folder / "weights", folder, SINGLE_PROCESS)) as pool:
        pool.load(make_policy())


def test_a_server_that_is_down_or_too_small_is_refused(tmp_path):
    with pytest.raises(TransientError, match="is down"):
        load(tmp_path, servers=[f"http://127.0.0.1:{free_port()}"])
    with serving(lambda _: MODELS) as server, pytest.raises(SettingsError, match="max-model-len"):
        load(tmp_path, 65, servers=[server.url])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"command": "no-such-vllm serve"}, SettingsError, "no program 'no-such-vllm'"),
        ({"command": "sh -c 'echo ValueError: full'"}, SettingsError, "started. ValueError: full"),
        ({"command": "sh -c 'sleep 60'", "timeout": 0.3}, TransientError, "was not up in 0.3 s"),
        ({"sync": "transfer"}, SettingsError, "needs GPUs"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, settings, kind, message):
    with pytest.raises(kind, match=message):
        load(tmp_path, **settings)
