"""Gathers and exports a policy's full weights, with any LoRA adapters merged.

Under ZeRO-3 each rank holds a shard, so all ranks must call these functions together.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.models.lora import adapted_layers
from trimtab.models.policy import Policy
from trimtab.utils.files import atomic_write
from trimtab.utils.runtime import skip_optional_import

Tensors = Iterator[tuple[str, Tensor]]
_UNTIED = {"tie_word_embeddings": False}


def is_sharded(model: torch.nn.Module) -> bool:
    """Returns whether ZeRO-3 has partitioned the model's parameters."""
    return hasattr(next(model.parameters()), "ds_id")


def full_tensors(model: PreTrainedModel, untie: bool = False) -> Tensors:
    """Yields each weight under its Hugging Face name. With `untie`, tied ones come twice.

    Only one layer is gathered at a time, so copy each tensor before asking for the next.
    """
    adapted = adapted_layers(model)
    for name, parameter in model.named_parameters(remove_duplicate=not untie):
        owner, is_adapted, suffix = name.partition(".base_layer.")
        if is_adapted and suffix == "weight":
            with _gathered(adapted[owner].parameters()), torch.no_grad():
                merged = parameter.float() + adapted[owner].get_delta_weight("default").float()
            yield f"{owner}.weight", merged.to(parameter.dtype)
        elif ".lora_" not in name:
            with _gathered([parameter]):
                yield owner + (f".{suffix}" if is_adapted else ""), parameter.detach()
    stored = model.state_dict().keys()
    yield from ((name, buffer) for name, buffer in model.named_buffers() if name in stored)


def gather_weights(
    policy: Policy, receive: Callable[[Tensors], object], untie: bool = False
) -> None:
    """Passes the policy's `full_tensors` to `receive`, on the main process only."""
    tensors, ranks = full_tensors(policy.model, untie), policy.logprob_model.ranks

    def gather_on_this_rank() -> None:
        try:
            if ranks.is_main_process:
                receive(tensors)
        finally:
            # Every rank must join each remaining gather, even if `receive` failed.
            deque(tensors if is_sharded(policy.model) else (), maxlen=0)

    ranks.run_and_gather(gather_on_this_rank)


def export(
    policy: Policy,
    folder: Path,
    untie: bool = False,
    finish: Callable[[Path], None] | None = None,
) -> None:
    """Writes the model and its tokenizer as a Hugging Face folder, atomically.

    Args:
        policy: The policy to export.
        folder: The destination.
        untie: Whether to store tied input and output embeddings as two tensors.
        finish: Is called with the temporary folder, and may add files to it.
    """

    def write(tensors: Tensors) -> None:
        state = {name: tensor.to("cpu", copy=True) for name, tensor in tensors}
        with atomic_write(folder) as draft:
            with skip_optional_import("mlflow"):  # This imports DeepSpeed, which imports MLflow.
                policy.model.save_pretrained(draft, is_main_process=True, state_dict=state)
            policy.chat_tokenizer.tokenizer.save_pretrained(draft)
            if untie:
                config = json.loads((draft / "config.json").read_text())
                (draft / "config.json").write_text(json.dumps(config | _UNTIED))
            if finish:
                finish(draft)

    gather_weights(policy, write, untie)


def _gathered(parameters: Iterable[torch.nn.Parameter]) -> AbstractContextManager[None]:
    if not (sharded := [each for each in parameters if hasattr(each, "ds_id")]):
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    gathering: AbstractContextManager[None] = GatheredParameters(sharded)
    return gathering
