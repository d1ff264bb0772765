"""Checks that an exported folder, loaded as a user would load it, is the trained model."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trimtab.episodes import Row
from trimtab.errors import DataError
from trimtab.models.kernels.chunked_logprobs import ban_tokens
from trimtab.models.loading import load_model, prepare_model
from trimtab.models.policy import Policy
from trimtab.models.probes import MAX_MEAN_GAP
from trimtab.models.processor import banned_ids
from trimtab.models.rope import short_context

# Rounding moves a log-prob least on text that a model finds likely.
_QUESTION = "What now?"
_ANSWER = (
    "First I will look around the room and write down what I can see. There is a table next to "
    "the window, with 3 books and a small key on it. The door on the left is locked, so the next "
    "step is to pick up the key, walk to the door and try to open it."
)
_MAX_TOKENS = 128
_LARGE_LOGPROB = 10.0


class ExportCheck:
    """Holds the trainer's log-probs on a fixed text, to compare a folder's with them.

    Args:
        row: The text. Its trained tokens are at its end.
        expected: The trainer's log-probs of those tokens, [tokens], on the trainer's device.
        dtype: The type of the trainer's parameters.
    """

    def __init__(self, row: Row, expected: Tensor, dtype: torch.dtype) -> None:
        self._row, self._expected, self._dtype = row, expected, dtype

    @classmethod
    def of(cls, policy: Policy) -> Self:
        """Runs the text through the trainer. All ranks must call this together."""
        config, tokenizer = policy.model.config, policy.chat_tokenizer
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        length = min(each for each in (_MAX_TOKENS, context, short_context(config)) if each)
        prompt = tokenizer.encode_prompt([{"role": "user", "content": _QUESTION}])[: length // 2]
        row = Row.of_turn(prompt, tokenizer.encode(_ANSWER)[: length - len(prompt)])
        return cls(row, policy.logprob_model.compute_logprobs([row]).logp[0], policy.model.dtype)

    def verify(self, folder: Path) -> None:
        """Loads the folder, and raises a DataError unless it has the trainer's log-probs.

        The model stays in CPU memory. Its layers are on the trainer's device one at a time.
        """
        expected = self._expected
        model = load_model(folder, self._dtype, strict=True)
        prepare_model(model, torch.device("cpu"), self._dtype)
        _stream_layers(model, expected.device)
        ids = torch.tensor(self._row.ids, device=expected.device)
        with torch.no_grad():
            logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0, -len(expected) :]
        ban_tokens(logits, banned_ids(model.config))
        found = torch.empty_like(expected)
        for at, token in enumerate(self._row.ids[-len(expected) :]):  # Saves copying all logits.
            found[at] = logits[at].float().log_softmax(dim=-1)[token]
        if not expected.isfinite().all() and not found.isfinite().all():
            return  # It is a true copy of a policy that has diverged, which the guard reports.
        # Rounding grows with the logits, which are huge in a policy that has collapsed.
        limit = MAX_MEAN_GAP[self._dtype] * max(1.0, -float(expected.mean()) / _LARGE_LOGPROB)
        if not (gap := float((found - expected).abs().mean())) <= limit:
            raise DataError(
                f"Its log-probs differ from the trainer's by {gap:.2g} on average, "
                f"and rounding explains {limit:.2g} at most."
            )


def _stream_layers(model: PreTrainedModel, device: torch.device) -> None:
    """Moves the model to the device, except for its layers, which are there only while they run."""
    inputs = model.get_input_embeddings()

    def place(module: torch.nn.Module) -> None:
        # Gemma 4's embeddings for each layer can be half of its weights.
        is_table = isinstance(module, torch.nn.Embedding) and module is not inputs
        if is_table or isinstance(module, GradientCheckpointingLayer):
            module.register_forward_pre_hook(enter)
            module.register_forward_hook(leave)
            return
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.data = tensor.data.to(device)
        for child in module.children():
            place(child)

    def enter(module: torch.nn.Module, *_: Any) -> None:
        module.to(device)

    def leave(module: torch.nn.Module, *_: Any) -> None:
        module.to("cpu")

    place(model)
