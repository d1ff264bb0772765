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
from transformers.core_model_loading import revert_weight_conversion

from trimtab.errors import DataError
from trimtab.models.export_check import ExportCheck
from trimtab.models.logprobs import is_sharded
from trimtab.models.lora import adapted_layers, adapted_weight, merged_weight
from trimtab.models.policy import Policy
from trimtab.models.processor import write_processor
from trimtab.utils.files import atomic_write
from trimtab.utils.runtime import skip_optional_import

Tensors = Iterator[tuple[str, Tensor]]
_UNTIED = {"tie_word_embeddings": False}


def full_tensors(model: PreTrainedModel, untie: bool = False) -> Tensors:
    """Yields each weight under its Hugging Face name. With `untie`, tied ones come twice.

    Only one layer is gathered at a time, so copy each tensor before asking for the next.
    """
    adapters = {id(adapted_weight(layer)): layer for layer in adapted_layers(model).values()}
    for name, parameter in model.named_parameters(remove_duplicate=not untie):
        if (layer := adapters.get(id(parameter))) is not None:
            with _gathered([parameter, *layer.lora_A.parameters(), *layer.lora_B.parameters()]):
                merged = merged_weight(layer)
            yield _unwrapped(name), merged
        elif ".lora_" not in name:
            with _gathered([parameter]):
                yield _unwrapped(name), parameter.detach()
    stored = model.state_dict().keys()
    yield from ((_unwrapped(name), each) for name, each in model.named_buffers() if name in stored)


def as_stored(model: PreTrainedModel, tensors: Tensors) -> Tensors:
    """Yields `full_tensors` with the names and shapes that they have in an exported file.

    transformers renames some weights and fuses experts as it loads them. vLLM expects neither.
    """
    for name, tensor in tensors:
        yield from revert_weight_conversion(model, {name: tensor}).items()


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
    verify: bool = True,
) -> None:
    """Writes the model, its tokenizer and any processor as a Hugging Face folder, atomically.

    Args:
        policy: The policy to export.
        folder: The destination.
        untie: Whether to store tied input and output embeddings as two tensors.
        finish: Is called with the temporary folder, and may add files to it.
        verify: Whether to load the folder and compare its log-probs with the trainer's, before it
            replaces the destination. Only a caller that compares them itself should turn it off.

    Raises:
        DataError: If the folder would not hold the trained model.
    """
    check = ExportCheck.of(policy) if verify else None

    def write(tensors: Tensors) -> None:
        state = {name: tensor.to("cpu", copy=True) for name, tensor in tensors}
        with atomic_write(folder) as draft:
            with skip_optional_import("mlflow"):  # This imports DeepSpeed, which imports MLflow.
                policy.model.save_pretrained(draft, is_main_process=True, state_dict=state)
            del state  # The check loads the weights into CPU memory again.
            policy.chat_tokenizer.tokenizer.save_pretrained(draft)
            write_processor(policy.model, draft)
            if untie:
                config = json.loads((draft / "config.json").read_text())
                (draft / "config.json").write_text(json.dumps(config | _UNTIED))
            if finish:
                finish(draft)
            try:
                if check:
                    check.verify(draft)
            except DataError as error:
                raise DataError(
                    f"The export to {folder} is not the trained model, and was discarded. {error} "
                    "Checkpoints and any earlier export are intact."
                ) from error

    gather_weights(policy, write, untie)


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")


def _gathered(parameters: Iterable[torch.nn.Parameter]) -> AbstractContextManager[None]:
    if not (sharded := [each for each in parameters if hasattr(each, "ds_id")]):
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    gathering: AbstractContextManager[None] = GatheredParameters(sharded)
    return gathering
