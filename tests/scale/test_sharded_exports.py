"""Exports of unusual families from two ranks under ZeRO-3, against one process of plain PyTorch."""

import pytest

from export_job import CASES, ROWS, train_and_export
from families import FAMILIES
from helpers import PROMPT, make_tokenizer, run_two_ranks
from trimtab.models.policy import Policy
from trimtab.utils.distributed import SINGLE_PROCESS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    run_two_ranks("export_job.py", folder, *CASES)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_export_the_model_that_one_process_trains(job, name, tmp_path):
    alone = train_and_export(tmp_path, name, SINGLE_PROCESS)
    exported = Policy.load(job / name / "model", PROMPT, alone.compute)
    start = Policy.of(FAMILIES[CASES[name][0]](), make_tokenizer(), PROMPT, alone.compute)
    expected, found, before = (
        each.logprob_model.compute_logprobs(ROWS).logp for each in (alone, exported, start)
    )
    assert (found - expected).norm() < 0.01 * (before - expected).norm()


def test_a_wrong_export_stops_every_rank(job):
    for rank in range(2):
        assert "is not the trained model" in (job / f"error-{rank}").read_text()
    assert not (job / "wrong").exists()
