"""The groups that RL stores, on real runs."""

import numpy as np
import pytest

from helpers import lake_tasks
from loops import Crash, finish
from trimtab.algorithms.advantages import batch_advantages
from trimtab.callbacks import Callback, CallbackList
from trimtab.episodes import episodes_of, turns_of
from trimtab.tracking.group_samples import GroupSamples, read_sample, remove_other_samples
from trimtab.tracking.settings import TrackingSettings
from trimtab.training.state import events_of
from trimtab.utils.files import write_jsonl
from workspaces import call_here


@pytest.fixture
def samples(tmp_path):
    return tmp_path / ".trimtab/groups"


def storing(loop, samples, *others, **settings):
    loop.callback = CallbackList(GroupSamples(samples, TrackingSettings(**settings)), *others)
    return loop


class Seen(Callback):
    def on_groups(self, metrics, groups):
        self.groups = groups


def test_the_stored_advantages_are_the_estimators(make_loop, samples, tmp_path):
    loop = storing(make_loop(iterations=1), samples, seen := Seen())
    records = finish(loop).records
    stored = read_sample(samples, records[0])
    turns = len(turns_of(episodes_of(seen.groups)))
    expected = batch_advantages(seen.groups, loop.settings.advantage, *np.zeros((2, turns)))
    found = [turn.advantage for episode in stored for turn in episode.turns]
    assert found == pytest.approx(expected[: len(found)].tolist(), abs=1e-6)
    assert any(found)
    assert [each.reward for each in stored] == seen.groups[0].returns + seen.groups[1].returns

    write_jsonl(tmp_path / "reports/rl.jsonl", records)
    assert "advantage" in call_here(tmp_path, "episodes", "--iteration", "1").stdout


def test_a_critics_advantages_differ_by_turn_and_text_can_be_left_out(make_loop, samples):
    loop = make_loop(iterations=2, algorithm="starpo_ppo")
    _, record = finish(storing(loop, samples, episode_text=False, groups_per_iteration=4)).records
    longest = max(read_sample(samples, record), key=lambda episode: len(episode.turns))
    assert len({turn.advantage for turn in longest.turns}) > 1
    assert not any("action>" in path.read_text() for path in samples.iterdir())


def test_a_resume_a_rollback_and_another_run_leave_each_iteration_its_own_groups(
    make_loop, samples
):
    def run(folder, *callbacks, rate=1.0):  # That rate collapses the policy.
        settings = {"iterations": 4, "learning_rate": rate, "validation": {"every": 2}}
        loop = make_loop(folder, lake_tasks(48, size=3), **settings)
        return finish(storing(loop, samples, *callbacks))

    def stored(state):
        return [read_sample(samples, record) for record in state.records]

    unbroken = run("unbroken")
    assert "rollback" in [event.kind for _, event in events_of(unbroken.records)]
    expected = stored(unbroken)
    assert [{each.iteration for each in sample} for sample in expected] == [{1}, {2}, {3}, {4}]
    with pytest.raises(KeyboardInterrupt):
        run("broken", Crash(4))
    other = run("other", rate=1e-4)
    resumed = run("broken")
    assert stored(resumed) == expected != stored(other)
    remove_other_samples(samples, resumed.records)
    assert stored(resumed) == expected
    assert len(list(samples.iterdir())) == 4
