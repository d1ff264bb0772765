"""Against a real vLLM server, on a small Qwen3 with tied embeddings."""

import json
import math
import shutil
from contextlib import closing

import psutil
import pytest
import torch

from families import FAMILIES, ORIGINAL_CONTEXT
from helpers import PROMPT, ROOT, is_gone, lake_tasks, make_rollouts, make_tokenizer
from qwen import write_small_qwen
from services import VLLM, VLLM_FLAGS, VLLM_PYTHON, needs_vllm
from trimtab.episodes import Row, StopReason, episodes_of, turns_of
from trimtab.errors import DivergedError, SettingsError, TrimtabError
from trimtab.inference.base import SamplingRequest
from trimtab.inference.settings import SamplerSettings
from trimtab.inference.vllm.client import VllmClient
from trimtab.inference.vllm.pool import ServerPool
from trimtab.inference.vllm.process import first_error
from trimtab.inference.vllm.sampler import VllmSampler
from trimtab.inference.vllm.transfer import buckets, update_info
from trimtab.models.lora import add_adapters
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings, LoraSettings
from trimtab.models.weights import full_tensors
from trimtab.rollout.actors import ModelActor
from trimtab.utils.distributed import SINGLE_PROCESS
from workspaces import (
    SMALL,
    call,
    call_here,
    commit_stages,
    edit,
    make_workspace,
    read,
    run_stages,
    started,
    wait_for,
)

LONGEST = 256
STARTED = {"engine": "vllm", "command": VLLM, "arguments": VLLM_FLAGS}
pytestmark = [
    pytest.mark.slow,
    needs_vllm,
]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_small_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def policy(qwen):
    return Policy.load(qwen, PROMPT, ComputeSettings(device="cpu"))


@pytest.fixture(scope="module")
def pool(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    settings = SamplerSettings(**STARTED)
    with closing(ServerPool(settings, LONGEST, folder / "weights", folder, SINGLE_PROCESS)) as pool:
        pool.load(Policy.load(qwen, PROMPT, ComputeSettings(device="cpu")))
        yield pool


@pytest.fixture
def sampler(pool, policy):
    (sampler := VllmSampler(pool, policy, LONGEST)).update_weights(0)
    return sampler


def nudge(policy, size=1e-3):
    for parameter in policy.model.parameters():
        parameter.data += size * parameter.requires_grad * torch.randn_like(parameter)
    policy.logprob_model.revision += 1


def test_the_server_listens_on_loopback_only(pool):
    children = [each for each in psutil.Process().children(recursive=True) if not is_gone(each.pid)]
    sockets = [each for child in children for each in child.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_after_each_sync_episodes_are_the_trainers_policys(sampler, policy):
    rollouts = make_rollouts()
    for version, temperature in enumerate([0.7, 1.0, 1.5], start=1):
        sampler.sleep()
        nudge(policy, 0.02)
        sampler.update_weights(version)
        actor = ModelActor(policy.chat_tokenizer, sampler, rollouts.limits, temperature)
        turns = turns_of(episodes_of(rollouts.rollout(actor, lake_tasks(2), 3, 0)))
        assert {turn.policy_version for turn in turns} == {version}
        assert len({turn.tokens.reply for turn in turns}) > len(turns) / 2
        scores = policy.logprob_model.compute_logprobs(
            list(map(policy.chat_tokenizer.row, turns)), temperature
        )
        reported = [each for turn in turns for each in turn.tokens.logprobs]
        assert scores.logp[scores.mask].tolist() == pytest.approx(reported, abs=1e-3)
        assert sampler.metrics["probe_gap"] < 1e-3


def test_a_sync_that_is_skipped_stops_the_run(sampler, policy, monkeypatch):
    nudge(policy, 1e-4)
    monkeypatch.setattr(VllmClient, "reload", lambda *_: None)
    with pytest.raises(TrimtabError, match="is not sampling from the policy"):
        sampler.update_weights(1)
    with pytest.raises(TrimtabError, match="last weight sync failed"):
        sampler.sample([SamplingRequest((5, 6), 0)], 1.0, 4)


def test_a_stale_prefix_cache_stops_the_run(sampler, policy, monkeypatch):
    call = VllmClient.call

    def without_pause(client, path, *more, **options):
        return None if path.startswith("/pause") else call(client, path, *more, **options)

    nudge(policy, 0.02)
    monkeypatch.setattr(VllmClient, "call", without_pause)
    with pytest.raises(TrimtabError, match="is not sampling from the policy"):
        sampler.update_weights(1)


def with_errors(monkeypatch, error_at):
    """Adds `error_at(request, token)` to the server's log-probs, and returns the prompts sent."""
    complete, prompts = VllmClient.complete, []

    def faulty(client, prompt, *more, **options):
        ids, logprobs = complete(client, prompt, *more, **options)
        prompts.append(prompt)
        return ids, [each + error_at(len(prompts) - 1, at) for at, each in enumerate(logprobs)]

    monkeypatch.setattr(VllmClient, "complete", faulty)
    return prompts


@pytest.mark.parametrize(
    ("limits", "error_at", "outcome"),
    [
        ({}, lambda request, at: 2.0 * (request == at == 0), 0),
        ({}, lambda request, at: 0.3 * (request < 4), 1),
        ({}, lambda request, at: 0.3, "on average, and sampler.max_mean_gap allows 0.1"),
        ({}, lambda request, at: math.nan if at == 3 else 0, "off by nan"),
        ({"max_gap": 0.5}, lambda request, at: 0.3, 0),
        ({"max_gap": 0.5}, lambda request, at: at == 0, "sampler.max_gap allows 0.5"),
        ({"max_mean_gap": 0.5}, lambda request, at: 0.3, 0),
    ],
)
def test_in_bf16_the_probe_judges_the_mean_and_looks_twice(
    pool, qwen, monkeypatch, limits, error_at, outcome
):
    policy = Policy.load(qwen, PROMPT, ComputeSettings(device="cpu", precision="bf16"))
    monkeypatch.setattr(pool, "settings", pool.settings.model_copy(update=limits))
    sampler, prompts = VllmSampler(pool, policy, 40), with_errors(monkeypatch, error_at)
    if isinstance(outcome, str):
        with pytest.raises(TrimtabError, match=outcome):
            sampler.update_weights(1)
    else:
        sampler.update_weights(1)
        assert sampler.metrics["probe_repeated"] == outcome
    whole = policy.chat_tokenizer.encode_prompt([{"role": "user", "content": "Tell"}])
    assert {(each[0], len(each), each[-1]) for each in prompts} == {(whole[0], 24, whole[-1])}


def test_a_server_in_fp32_does_not_multiply_in_tf32(pool):
    children = [each for each in psutil.Process().children(recursive=True) if not is_gone(each.pid)]
    servers = [each for each in children if "--dtype=float32" in each.cmdline()]
    assert "ieee" in {each.environ().get("TRITON_F32_DEFAULT") for each in servers}


def policy_of(family):
    return Policy.of(FAMILIES[family](), make_tokenizer(), PROMPT, ComputeSettings(device="cpu"))


@pytest.mark.parametrize(
    ("family", "cause"),
    [("Phi", f"--max-model-len {ORIGINAL_CONTEXT}"), ("gpt-oss", "does not reload the experts")],
)
def test_a_users_server_that_cannot_follow_the_model_is_refused(pool, family, cause, tmp_path):
    settings = SamplerSettings(engine="vllm", servers=[pool.clients[0].url])
    own = ServerPool(settings, ORIGINAL_CONTEXT, tmp_path / "weights", tmp_path, SINGLE_PROCESS)
    with closing(own), pytest.raises(SettingsError, match=cause):
        own.load(policy_of(family))


@pytest.mark.parametrize(
    ("family", "lora", "restarts"),
    [
        ("Gemma 2", None, False),
        ("GLM-MoE", LoraSettings(rank=2), True),
        ("gpt-oss", LoraSettings(rank=2), False),
        ("gpt-oss", None, True),
    ],
)
def test_servers_follow_a_tied_head_and_experts(family, lora, restarts, tmp_path):
    policy, settings, urls = policy_of(family), SamplerSettings(**STARTED), set()
    if lora:
        add_adapters(policy.model, lora, 0)
    with closing(ServerPool(settings, 64, tmp_path / "weights", tmp_path, SINGLE_PROCESS)) as pool:
        sampler = VllmSampler(pool, policy, 64)
        for version in range(2):
            nudge(policy, 0.02)
            sampler.update_weights(version)
            assert sampler.metrics["probe_gap"] < 1e-3
            urls.add(pool.clients[0].url)
        assert [VllmClient(url, 5).is_up() for url in urls].count(False) == restarts


def test_a_failed_start_names_the_error_and_not_a_warning():
    log = "(pid=1) WARNING 12-29 like `OSError: [Errno 24]`\n(pid=1) ERROR 12-29 KeyError: 'head'\n"
    assert first_error(log) == "KeyError: 'head'"


def test_diverged_weights_are_kept_from_the_server_and_left_to_the_guard(sampler, policy):
    healthy = {name: each.clone() for name, each in policy.model.state_dict().items()}
    nudge(policy, math.nan)
    sampler.update_weights(1)
    with pytest.raises(DivergedError):
        sampler.sample([SamplingRequest((5, 6), 0)], 1.0, 4)
    policy.model.load_state_dict(healthy)
    nudge(policy)
    sampler.update_weights(1)
    assert sampler.sample([SamplingRequest((5, 6), 0)], 1.0, 4)[0].version == 1


def test_a_reply_goes_on_past_a_fence_until_it_is_complete(pool, sampler, policy):
    (tick,) = policy.chat_tokenizer.encode("`")
    policy.model.get_output_embeddings().weight.data[tick] *= 20  # So it repeats itself.
    policy.logprob_model.revision += 1
    sampler.update_weights(1)
    prompt = (5, 6, tick)
    (sample,) = sampler.sample(
        [SamplingRequest(prompt, 0, is_complete=lambda ids: len(ids) == 8)], 0, 20
    )
    assert (sample.ids, sample.stop_reason) == ((tick,) * 8, StopReason.END_OF_REPLY)
    expected = (
        policy.logprob_model.compute_logprobs([Row.of_turn(prompt, sample.ids)]).logp[0].tolist()
    )
    assert sample.logprobs == pytest.approx(expected, abs=1e-3)


def test_vllm_accepts_our_description_of_a_transfer(policy):
    """As much of it as runs without a GPU."""
    parts = list(buckets(full_tensors(policy.model, untie=True), 100_000))
    assert len(parts) > 1
    assert [name for part in parts for name in part] == list(policy.model.state_dict())
    check = (
        "import json, sys\n"
        "from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferUpdateInfo\n"
        "info = IPCWeightTransferUpdateInfo(**json.load(sys.stdin))\n"
        "assert [list(each) for each in info.ipc_handles] == [['card']] * len(info.names)\n"
    )
    meta = {name: tensor.to("meta") for name, tensor in parts[0].items()}
    switches = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "VLLM_NO_USAGE_STATS": "1"}
    typed = json.dumps(update_info(meta, "card"))
    assert call(ROOT, VLLM_PYTHON, "-c", check, typed=typed, **switches).returncode == 0


@pytest.fixture(scope="module")
def cloned(qwen, tmp_path_factory):
    """A workspace that is ready for RL."""
    folder = make_workspace(
        tmp_path_factory.mktemp("vllm") / "cloned",
        model={"name": str(qwen)},
        rollout={"max_turns": 3, "max_prompt_tokens": 240, "max_reply_tokens": 8},
        tasks={"train": 256, "validation": 16, "test": 16},
        collect={"source": "expert", "tasks": 96, "attempts": 1},
        sft=SMALL["sft"] | {"epochs": 10},
        validate_rollouts={"groups": 8, "group_size": 4},
        rl=SMALL["rl"] | {"iterations": 4, "groups": 4, "group_size": 4},
        checkpoints={"time_share": 1e-6},
    )
    commit_stages(folder, "tasks", "collect", "validate_demos", "sft", "validate_rollouts")
    return folder


def test_the_pipeline_runs_on_a_server_that_the_user_runs(cloned, pool, tmp_path):
    folder = shutil.copytree(cloned, tmp_path / "own")
    edit(folder, "sampler", engine="vllm", servers=[pool.clients[0].url])
    edit(folder, "rl", processes=2, max_staleness=1)
    assert "all 1 vLLM servers answer" in call_here(folder, "doctor").output
    run_stages(folder, "validate_rollouts")
    call(folder, "trimtab", "stage", "rl")
    run_stages(folder, "evaluate")
    records = read(folder / "reports/rl.jsonl")
    assert [each["probe_gap"] < 1e-3 for each in records] == [True] * 4
    assert records[0]["sampler_gap"] < 1e-3
    assert max(each["policy_lag_max"] for each in records) == 1
    assert read(folder / "reports/evaluation.json")["rl"]["valid_format"] > 0.8
    assert read(folder / "models/rl/config.json")["tie_word_embeddings"]


def test_a_server_that_dies_is_restarted_and_no_iteration_is_lost(cloned, tmp_path):
    folder = shutil.copytree(cloned, tmp_path / "started")
    edit(folder, "rl", iterations=6)
    edit(folder, "sampler", **STARTED)
    journal = folder / "reports/rl.jsonl"

    def servers():
        children = run.children(recursive=True)
        return [each for each in children if not is_gone(each.pid) and "--model" in each.cmdline()]

    with started(folder, "trimtab", "run", "--until", "rl") as run:
        wait_for(lambda: journal.exists() and journal.read_text().count("\n") >= 3)
        before, first = read(journal), servers()
        next(each for each in first if each.cmdline()[0] == str(VLLM_PYTHON)).kill()
        wait_for(lambda: all(is_gone(each.pid) for each in first), seconds=60)
        wait_for(servers)
        second = servers()
        assert run.wait(300) == 0
    told = (tmp_path / "log.txt").read_text()
    assert "The vLLM server at" in told
    assert "Trying again" in told
    records = read(journal)
    assert records[: len(before)] == before
    assert [each["iteration"] for each in records] == [1, 2, 3, 4, 5, 6]
    assert max(max(each["probe_gap"], each["sampler_gap"]) for each in records) < 1e-3
    assert all(is_gone(each.pid) for each in second)
    assert not list(folder.glob(".trimtab/sampler-*"))
