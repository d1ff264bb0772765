"""Supervised fine-tuning (SFT), with cross-entropy on the reply tokens of demonstrations."""

import math
from collections.abc import Sequence

from pydantic import BaseModel
from torch import Tensor

from trimtab.algorithms.losses import LossDenominators, aggregate
from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.episodes import Row
from trimtab.errors import TrimtabError
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import Engine, accumulate, dummy_forward_backward
from trimtab.training.settings import SFTSettings
from trimtab.training.shuffling import shuffled_batches
from trimtab.utils.hashing import derive_seed

_MAX_RECORDS = 200


class SFTState(BaseModel):
    step: int = 0
    skipped_steps: int = 0


def warmup_cosine(step: int, steps: int, warmup_share: float) -> float:
    """Returns the factor on the learning rate at a step, counted from 0."""
    warmup = math.ceil(warmup_share * steps)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def train_sft(
    engine: Engine,
    rows: Sequence[Row],
    settings: SFTSettings,
    seed: int,
    checkpoints: Checkpoints,
    callback: Callback = NO_CALLBACK,
) -> None:
    """Trains the engine's model in place, resuming from the newest checkpoint if there is one.

    Args:
        engine: Holds the model and the optimizer.
        rows: The demonstrations, one for each turn.
        settings: The epochs, the batch size and the learning rate schedule.
        seed: Decides the order of the rows.
        checkpoints: Where the run saves and resumes.
        callback: Receives the progress and the metrics.
    """
    batches = [
        batch
        for epoch in range(settings.epochs)
        for batch in shuffled_batches(
            len(rows), settings.batch_rows, derive_seed(seed, "sft", epoch)
        )
    ]
    state = checkpoints.restore(engine, SFTState)
    if state.step:
        callback.on_message(f"Resuming SFT after step {state.step}.")
    callback.on_progress("sft", state.step, len(batches))
    for batch in batches[state.step :]:
        rate = settings.learning_rate * warmup_cosine(
            state.step, len(batches), settings.warmup_share
        )
        loss = accumulate_gradients(engine, [rows[index] for index in batch])
        norm = engine.step(rate, settings.max_grad_norm)
        state.step += 1
        state.skipped_steps += not math.isfinite(norm)
        if (len(batches) - state.step) % math.ceil(len(batches) / _MAX_RECORDS) == 0:
            callback.on_log(
                "sft", state.step, {"loss": loss, "grad_norm": norm, "learning_rate": rate}
            )
        callback.on_progress("sft", state.step, len(batches), f"loss {loss:.3f}")
        if checkpoints.is_due or state.step == len(batches):
            checkpoints.save(state.step, engine, state)
    if 2 * state.skipped_steps > len(batches):
        raise TrimtabError(
            "Most SFT steps had a gradient that is not finite. Lower sft.learning_rate."
        )
    if state.skipped_steps:
        callback.on_message(
            f"Skipped {state.skipped_steps} SFT steps whose gradient was not finite."
        )


def accumulate_gradients(engine: Engine, rows: Sequence[Row]) -> float:
    """Runs forward and backward over a batch, and returns its loss. It takes no step."""
    lengths = [sum(row.mask) for row in rows]
    denominators = LossDenominators(len(rows), sum(lengths), max(lengths))

    def run_passes() -> list[Tensor]:
        losses = []
        for batch in engine.logprob_model.micro_batches(rows):
            if not batch:
                dummy_forward_backward(engine)
                continue
            output = engine.forward([rows[index] for index in batch], temperature=1.0)
            loss = aggregate(-output.logp, output.mask, "token-mean", denominators)
            engine.backward(loss)
            losses.append(loss.detach())
        return losses

    total = sum(map(float, accumulate(engine, run_passes)), 0.0)
    return sum(engine.logprob_model.ranks.gather(total))
