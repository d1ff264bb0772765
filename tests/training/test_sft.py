import pytest
import torch

from helpers import make_policy, weights_of
from trimtab.callbacks import Callback
from trimtab.episodes import Row
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import make_engine
from trimtab.training.settings import CheckpointSettings, SFTSettings
from trimtab.training.sft import train_sft, warmup_cosine


class Records(Callback):
    def __init__(self, crash_at=None):
        self.seen, self.crash_at = {}, crash_at

    def on_log(self, stage, step, values):
        if step == self.crash_at:
            raise KeyboardInterrupt
        self.seen[step] = values


def run_sft(rows, folder, callback, compute=None, **changes):
    policy = make_policy(**compute or {})
    settings = SFTSettings(**{"engine": "torch", "learning_rate": 1e-3} | changes)
    checkpoints = Checkpoints(folder, CheckpointSettings(time_share=1))
    train_sft(make_engine(policy.logprob_model, settings), rows, settings, 0, checkpoints, callback)
    return weights_of(policy.model)


@pytest.mark.parametrize("tokens_per_pass", [1, 1000])
def test_the_loss_is_transformers_cross_entropy_on_the_reply_tokens(tmp_path, tokens_per_pass):
    rows = [Row.of_turn((1, 2, 3), (4, 5)), Row.of_turn((1,), (6, 7, 8, 9))]
    ids = torch.tensor([row.ids for row in rows])
    labels = ids.masked_fill(~torch.tensor([row.mask for row in rows]), -100)
    run_sft(rows, tmp_path, records := Records(), {"tokens_per_pass": tokens_per_pass})
    expected = make_policy().model(ids, labels=labels).loss.item()
    assert records.seen[1]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_an_interrupted_run_equals_an_unbroken_one(demo_rows, tmp_path, engine):
    expected = run_sft(demo_rows, tmp_path / "unbroken", unbroken := Records(), engine=engine)
    with pytest.raises(KeyboardInterrupt):
        run_sft(demo_rows, tmp_path / "broken", Records(crash_at=4), engine=engine)
    found = run_sft(demo_rows, tmp_path / "broken", resumed := Records(), engine=engine)
    assert torch.equal(found, expected)
    assert resumed.seen == {step: seen for step, seen in unbroken.seen.items() if step >= 4}


def test_the_rate_warms_up_and_decays_without_a_wasted_step():
    factors = [warmup_cosine(step, 20, 0.1) for step in range(20)]
    assert factors[:3] == [0.5, 1.0, 1.0]
    assert factors[2:] == sorted(factors[2:], reverse=True)
    assert 0 < factors[-1] < 0.01
    assert warmup_cosine(0, 1, 0.1) == warmup_cosine(0, 1, 0.0) == 1
