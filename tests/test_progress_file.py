import pytest

from trimtab.progress_file import Job, ProgressFile, Work, running_job
from trimtab.utils.locks import hold_lock


def test_a_job_is_running_only_while_it_holds_the_lock(tmp_path):
    assert running_job(tmp_path) is None
    with hold_lock(tmp_path / "run.lock", "It"):
        assert running_job(tmp_path).step is None
        progress = ProgressFile(tmp_path, "evaluate").__enter__()  # A killed job never exits.
        for label, done in (("base", 0), ("base", 8), ("sft", 2)):
            progress.on_progress(label, done, 8)
        job = running_job(tmp_path)
        assert (job.step, list(job.work), job.work["sft"].done) == ("evaluate", ["sft"], 2)
    assert running_job(tmp_path) is None

    with hold_lock(tmp_path / "run.lock", "It"):
        (tmp_path / "run.lock").write_text("1")  # Another process has taken over.
        assert running_job(tmp_path) == Job(process="1")


def test_a_step_that_lacks_the_lock_writes_nothing(tmp_path):
    ProgressFile(tmp_path, "rl").on_progress("rl", 1, 2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("done", "now", "left"), [(50, 100, None), (60, 100, 400), (60, 104, 396), (60, 900, 390)]
)
def test_the_time_left_ignores_work_before_a_resume_and_stops_falling_in_a_stall(done, now, left):
    work = Work(done=done, total=100, note="", began=0, updated=100, done_before=50)
    assert work.seconds_left(now) == left
