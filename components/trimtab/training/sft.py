"""Behaviour cloning: cross-entropy on the reply tokens of demonstrations."""

import math
from collections.abc import Sequence

from pydantic import BaseModel

from trimtab.algorithms.aggregation import Totals, aggregate
from trimtab.episodes import Row
from trimtab.errors import TrimtabError
from trimtab.hashing import derive_seed
from trimtab.reporting import SILENT, Reporter
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engine import Engine, pass_idly
from trimtab.training.settings import SftSettings
from trimtab.training.shuffling import shuffled_batches

_MAX_RECORDS = 200


class SftState(BaseModel):
    step: int = 0
    skipped_steps: int = 0


def warmup_cosine(step: int, steps: int, warmup_share: float) -> float:
    """The factor on the rate at a step counted from 0."""
    warmup = math.ceil(warmup_share * steps)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def clone_behaviour(
    engine: Engine,
    rows: Sequence[Row],
    settings: SftSettings,
    seed: int,
    checkpoints: Checkpoints,
    reporter: Reporter = SILENT,
) -> None:
    batches = [
        batch
        for epoch in range(settings.epochs)
        for batch in shuffled_batches(
            len(rows), settings.batch_rows, derive_seed(seed, "sft", epoch)
        )
    ]
    state = checkpoints.restore(engine, SftState)
    if state.step:
        reporter.message(f"Resuming SFT after step {state.step}.")
    reporter.progress("sft", state.step, len(batches))
    for batch in batches[state.step :]:
        rate = settings.learning_rate * warmup_cosine(
            state.step, len(batches), settings.warmup_share
        )
        loss = accumulate(engine, [rows[index] for index in batch])
        norm = engine.step(rate, settings.max_grad_norm)
        state.step += 1
        state.skipped_steps += not math.isfinite(norm)
        if (len(batches) - state.step) % math.ceil(len(batches) / _MAX_RECORDS) == 0:
            reporter.record(state.step, {"loss": loss, "grad_norm": norm, "learning_rate": rate})
        reporter.progress("sft", state.step, len(batches), f"loss {loss:.3f}")
        if checkpoints.is_due or state.step == len(batches):
            checkpoints.save(state.step, engine, state)
    if 2 * state.skipped_steps > len(batches):
        raise TrimtabError(
            "Most SFT steps had a gradient that is not finite. Lower sft.learning_rate."
        )
    if state.skipped_steps:
        reporter.message(f"Skipped {state.skipped_steps} SFT steps whose gradient was not finite.")


def accumulate(engine: Engine, rows: Sequence[Row]) -> float:
    """Leaves the batch's gradient in the engine, and gives its loss."""
    lengths = [sum(row.mask) for row in rows]
    totals = Totals(len(rows), sum(lengths), max(lengths))
    total = 0.0
    for batch in engine.scorer.micro_batches(rows):
        if not batch:
            pass_idly(engine)
            continue
        scores = engine.forward([rows[index] for index in batch], temperature=1.0)
        loss = aggregate(-scores.logp, scores.mask, "token-mean", totals)
        engine.backward(loss)
        total += loss.item()
    return sum(engine.scorer.ranks.gather(total))
