import pytest
import torch

from helpers import LIMITS, PROMPT, lake_tasks, make_rollouts
from qwen import write_small_qwen
from trimtab.chat.settings import PromptSettings
from trimtab.episodes import episodes_of, turns_of
from trimtab.models.lora import AdaptersDisabled, add_adapters
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings
from trimtab.models.weights import export
from trimtab.rollout.actors import local_actor
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import make_engine
from trimtab.training.settings import CheckpointSettings, SFTSettings
from trimtab.training.sft import train_sft


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_small_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_the_export_is_the_trained_policy_and_the_reference_is_its_start(
    qwen, demo_rows, tmp_path, engine
):
    compute = ComputeSettings(device="cpu", activation_checkpointing=True)
    settings = SFTSettings(engine=engine, learning_rate=1e-2, epochs=1, lora={"rank": 2})

    def logp(logprob_model):
        return logprob_model.compute_logprobs(demo_rows[:8]).logp

    def train():
        policy = Policy.load(qwen, PROMPT, compute)
        add_adapters(policy.model, settings.lora, 0)
        checkpoints = Checkpoints(tmp_path / "checkpoints", CheckpointSettings())
        engine = make_engine(policy.logprob_model, settings, compute)
        train_sft(engine, demo_rows, settings, 0, checkpoints)
        return policy

    start, trained = logp(Policy.load(qwen, PROMPT, compute).logprob_model), train()
    assert torch.equal(logp(AdaptersDisabled(trained.logprob_model)), start)
    assert (logp(trained.logprob_model) - start).abs().max() > 0.5
    assert torch.equal(
        logp(train().logprob_model), logp(trained.logprob_model)
    )  # Now from the checkpoint.

    export(trained, tmp_path / "merged")
    merged = Policy.load(tmp_path / "merged", PROMPT, compute)
    assert torch.allclose(logp(merged.logprob_model), logp(trained.logprob_model), atol=1e-4)
    assert {path.name for path in (tmp_path / "merged").iterdir()} == {
        path.name for path in qwen.iterdir()
    }
    stored = sum(path.stat().st_size for path in (tmp_path / "checkpoints").rglob("*.pt"))
    assert stored < (qwen / "model.safetensors").stat().st_size


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("thinking", [True, False])
def test_qwen_is_trained_on_what_it_saw_though_its_template_drops_reasoning(
    qwen, thinking, precision
):
    prompt = PromptSettings(history="all", system="Lake", thinking=thinking)
    policy = Policy.load(qwen, prompt, ComputeSettings(device="cpu", precision=precision))
    assert policy.logprob_model.use_tree
    assert policy.model.model.rotary_emb.inv_freq.dtype == torch.float32
    groups = make_rollouts(prompt=prompt).rollout(
        local_actor(policy, LIMITS, 1), lake_tasks(2), 2, 0
    )
    turns = turns_of(episodes_of(groups))
    shown = {policy.chat_tokenizer.tokenizer.decode(turn.tokens.prompt)[-10:] for turn in turns}
    assert shown == {"ssistant|>" if thinking else "</think>\n\n"}
    scores = policy.logprob_model.compute_logprobs(list(map(policy.chat_tokenizer.row, turns)))
    reported = [each for turn in turns for each in turn.tokens.logprobs]
    tolerance = 1e-4 if precision == "fp32" else 0.1
    assert scores.logp[scores.mask].tolist() == pytest.approx(reported, abs=tolerance)
