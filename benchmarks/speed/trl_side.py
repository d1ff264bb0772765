"""Times TRL's GRPOTrainer. It runs in TRL's own environment.

Prompts are handed over as ids, no reply ends early, and every reply counts as a call of the one
tool, so that TRL's own loop runs exactly the workload's turns.
"""

import tempfile
import time
from itertools import count, pairwise
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from datasets import Dataset
from speed.random_models import DEVICE, id_tokenizer, random_qwen3, synchronize
from speed.workloads import CLIP, KL, LEARNING_RATE, MODEL, WEIGHT_DECAY, Workload, reward, words

_PAGE_SIZE = 256
_CALL = {"type": "function", "function": {"name": "act", "arguments": {}}}


def act() -> str:
    """Acts."""
    return ""


def compute_rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return list(map(reward, completion_ids))


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        synchronize()
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def measure(
    shape: dict[str, Any],
    iterations: int,
    rows_per_pass: int,
    qwen3: str | None = None,
    continuous_batching: bool = False,
    same_kernels: bool = False,
) -> dict[str, Any]:
    """Returns the time of each iteration, and the tokens that it sampled and trained on.

    Args:
        shape: The fields of a `Workload`.
        iterations: How many iterations to run.
        rows_per_pass: The rows in a micro-batch.
        qwen3: The size of a random Qwen3 to train in place of `MODEL`, in bf16 on any GPU.
        continuous_batching: Whether to sample with it, in place of `generate`.
        same_kernels: Whether the linear layers use the same CPU kernels as Trimtab's.
    """
    work, calls, counted = Workload(**shape), count(), {"sampled": 0, "trained": 0, "rows": 0}
    on_gpu, sampling = bool(qwen3) and DEVICE == "cuda", [0.0] * iterations

    class Trainer(GRPOTrainer):
        def _tokenize_prompts(self, prompts: list[Any]) -> Any:
            tasks = [int(prompt[0]["content"]) for prompt in prompts]
            return [work.system() + work.opening(task) for task in tasks], None, {}

        def _get_tool_suffix_ids(self, _: Any) -> list[int]:
            return words(work.observation, "result", next(calls))

        def _generate_single_turn(self, *arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            generated = super()._generate_single_turn(*arguments, **options)
            sampling[self.state.global_step] += time.perf_counter() - started
            counted["sampled"] += sum(map(len, generated[0]))
            return generated

        def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
            mask = inputs["completion_mask"]
            counted["trained"] += int((mask * inputs.get("tool_mask", 1)).sum())
            counted["rows"] += int(mask.sum() + inputs["prompt_mask"].sum())
            return super()._compute_loss(model, inputs)

    if qwen3:
        model, tokenizer = random_qwen3(qwen3), id_tokenizer()
        dtype = torch.bfloat16 if on_gpu else torch.float32
        grpo_trainer.create_model_from_path = lambda *_, **__: random_qwen3(qwen3, dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if work.turns > 1:
        tokenizer.response_template = {}
        grpo_trainer.supports_tool_calling = lambda _: True
        grpo_trainer.is_chat_template_prefix_preserving = lambda _: True
        grpo_trainer.parse_response = lambda *_, **__: {"role": "assistant", "tool_calls": [_CALL]}
    tasks, clock = range(work.groups * iterations), Clock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model,
            reward_funcs=compute_rewards,
            args=_settings(work, iterations, rows_per_pass, folder, on_gpu, continuous_batching),
            train_dataset=Dataset.from_list(
                [{"prompt": [{"role": "user", "content": str(task)}]} for task in tasks]
            ),
            processing_class=tokenizer,
            tools=[act] if work.turns > 1 else None,
            callbacks=[clock],
        )
        trainer.eos_token_ids = [-1]
        if same_kernels:
            from trimtab.models.kernels.cpu_linear import use_cpu_linear

            use_cpu_linear(trainer.model)
            use_cpu_linear(trainer.ref_model)
        trainer.train()
    return {
        "seconds": [after - before for before, after in pairwise(clock.times)],
        "seconds_rollout": sampling,
        **{f"tokens_{name}": total // iterations for name, total in counted.items()},
    }


def _settings(
    work: Workload,
    iterations: int,
    rows_per_pass: int,
    folder: str,
    on_gpu: bool,
    continuous_batching: bool,
) -> GRPOConfig:
    # The cache holds every sequence whole, and no more, so that it does not inflate the peak.
    longest = work.instructions + work.turns * (work.observation + work.reply)
    pages = work.groups * work.group_size * (longest // _PAGE_SIZE + 2)
    return GRPOConfig(
        output_dir=folder,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        use_transformers_continuous_batching=continuous_batching,
        transformers_continuous_batching_config={"num_blocks": pages, "page_size": _PAGE_SIZE},
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        max_steps=iterations,
        num_generations=work.group_size,
        per_device_train_batch_size=rows_per_pass,
        gradient_accumulation_steps=work.groups * work.group_size // rows_per_pass,
        max_completion_length=work.turns * (work.reply + work.observation),
        max_tool_calling_iterations=work.turns - 1 or None,
        generation_kwargs={"max_new_tokens": work.reply}
        | ({"eos_token_id": -1} if continuous_batching else {"min_new_tokens": work.reply}),
        shuffle_dataset=False,
        loss_type="dapo",  # The mean over the batch's tokens, as ours.
        beta=KL,
        epsilon=CLIP,
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        lr_scheduler_type="constant",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
