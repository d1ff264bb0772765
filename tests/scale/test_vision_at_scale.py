"""Pictures on two real ranks, and against a real vLLM server."""

from contextlib import closing

import numpy as np
import pytest
import torch

import vision_job
from helpers import PROMPT, run_two_ranks
from services import VLLM, VLLM_FLAGS, needs_vllm
from trimtab.episodes import Row
from trimtab.errors import SettingsError
from trimtab.images import Image, content_of
from trimtab.inference.base import SamplingRequest
from trimtab.inference.settings import SamplerSettings
from trimtab.inference.vllm.pool import ServerPool
from trimtab.inference.vllm.sampler import VllmSampler
from trimtab.models.loading import load_chat_tokenizer
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings, VisionSettings
from trimtab.utils.distributed import SINGLE_PROCESS
from vision_families import write_qwen3_vl, write_smolvlm

LONGEST = 256
pytestmark = pytest.mark.slow


def test_ranks_with_and_without_pictures_make_the_update_of_one_process(tmp_path):
    write_qwen3_vl(tmp_path / "model")
    run_two_ranks("vision_job.py", tmp_path, *vision_job.CASES)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for case in vision_job.CASES:
        expected = vision_job.moved(tmp_path, case, SINGLE_PROCESS)
        assert torch.equal(first[case], second[case])
        assert (first[case] - expected).norm() / expected.norm() < 2e-2, case


@needs_vllm
def test_vllm_samples_from_pictures_as_the_trainer_scores_them(tmp_path):
    """vLLM's CPU build cannot load Qwen3-VL, which needs torchvision there."""
    model, compute = write_smolvlm(tmp_path / "model"), ComputeSettings(device="cpu")
    policy = Policy.load(model, PROMPT, compute, vision=VisionSettings(train_tower=True))
    rng = np.random.default_rng(0)
    first, second = map(Image.of, rng.integers(0, 256, (2, 16, 32, 3), np.uint8))
    contents = [content_of("a", first), content_of("a", second), content_of(second, first), "b"]
    chats = [[{"role": "user", "content": each}] for each in contents]
    prompts = list(map(policy.chat_tokenizer.encode_prompt, chats))
    settings = SamplerSettings(engine="vllm", command=VLLM, arguments=VLLM_FLAGS)
    pool = ServerPool(settings, LONGEST, tmp_path / "weights", tmp_path, SINGLE_PROCESS)
    with closing(pool):
        sampler = VllmSampler(pool, policy, LONGEST)
        for version in range(2):
            sampler.update_weights(version)
            replies = sampler.sample([SamplingRequest(each, 0) for each in prompts], 0.7, 4)
            rows = [Row.of_turn(p, each.ids) for p, each in zip(prompts, replies, strict=True)]
            scores = policy.logprob_model.compute_logprobs(rows, 0.7)
            reported = [value for each in replies for value in each.logprobs]
            assert scores.logp[scores.mask].tolist() == pytest.approx(reported, abs=1e-3)
            for parameter in policy.model.parameters():  # The tower's too.
                parameter.data += 0.02 * torch.randn_like(parameter)
            policy.logprob_model.revision += 1
        other = load_chat_tokenizer(model, PROMPT, image_options={"size": {"longest_edge": 16}})
        arguments = other.encode_prompt(chats[0]), 0, 1.0, 1, frozenset()
        with pytest.raises(SettingsError, match="to other tokens than the trainer"):
            pool.clients[0].complete(*arguments, image_processor=other.image_processor)
