"""Rivals and crashes, on a real registry. A higher number stands for a better model."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import pytest

from trimtab.errors import TrimtabError
from trimtab.registry.promotion import force, roll_back
from trimtab.registry.promotion_log import PromotionLog

WRITES = (
    "set_tag",
    "log_param",
    "set_registered_model_alias",
    "set_model_version_tag",
    "delete_tag",
)
WRITES_PER_PROMOTION = 6


def promote(store, version):
    while int((promotion_log := PromotionLog.read(store, "agent")).champion or 0) < version:
        if promotion_log.commit("promoted", str(version), "Better."):
            return


def alias(store):
    return int(store.client.get_registered_model("agent").aliases["champion"])


def interrupted(store, **before_write):
    """Calls `at_N` just before the client's Nth write."""
    count = iter(range(1000))

    def wrap(write):
        def wrapped(*arguments):
            before_write.get(f"at_{next(count)}", lambda: None)()
            return write(*arguments)

        return wrapped

    for name in WRITES:
        setattr(store.client, name, wrap(getattr(store.client, name)))
    return store


def die():
    raise SystemExit


@pytest.mark.parametrize("write", range(WRITES_PER_PROMOTION))
def test_a_crash_at_any_write_leaves_a_champion_and_the_rerun_finishes(connect, write):
    promote(store := connect(), 1)
    with pytest.raises(SystemExit):
        promote(interrupted(connect(), **{f"at_{write}": die}), 2)
    assert alias(store) in (1, 2)
    promote(store, 2)
    assert alias(store) == 2
    assert store.client.get_model_version("agent", "2").tags["gate.verdict"] == "promoted"
    assert [change.champion for change in PromotionLog.read(store, "agent").changes] == ["1", "2"]


@pytest.mark.parametrize(("slow", "fast"), [(2, 3), (3, 2)])
@pytest.mark.parametrize("write", range(WRITES_PER_PROMOTION))
def test_a_rival_at_any_write_leaves_the_better_of_the_two(connect, write, slow, fast):
    promote(store := connect(), 1)
    promote(interrupted(connect(), **{f"at_{write}": lambda: promote(store, fast)}), slow)
    assert alias(store) == 3
    assert PromotionLog.read(store, "agent").champion == "3"


def test_one_that_is_overtaken_and_then_dies_is_put_right_by_the_next_reader(connect):
    promote(store := connect(), 1)
    with pytest.raises(SystemExit):
        promote(interrupted(connect(), at_2=lambda: promote(store, 3), at_3=die), 2)
    assert PromotionLog.read(store, "agent").champion == "3"
    assert alias(store) == 3


def test_many_at_once_leave_the_best(connect):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(promote, [connect() for _ in range(8)], [5, 9, 2, 8, 3, 7, 4, 6]))
    line = [int(change.champion) for change in PromotionLog.read(connect(), "agent").changes]
    assert line == sorted(set(line))
    assert alias(connect()) == line[-1] == 9


def test_rollbacks_walk_back_past_deleted_versions_and_stop_at_the_first(connect):
    store = connect()
    for version in (1, 2, 3, 4):
        promote(store, version)
    store.client.delete_model_version("agent", "2")
    for expected in (3, 1):
        roll_back(store, "agent", "It swears.")
        assert alias(store) == expected
    assert store.client.get_model_version("agent", "3").tags == {
        "gate.verdict": "rolled_back",
        "gate.reasons": "It swears.",
        "gate.time": ANY,
    }
    with pytest.raises(TrimtabError, match="no earlier champion"):
        roll_back(store, "agent", "")
    assert alias(store) == 1


@pytest.mark.parametrize("write", range(WRITES_PER_PROMOTION))
def test_a_rollback_that_is_repeated_after_a_crash_goes_back_once(connect, write):
    for version in (1, 2, 3):
        promote(store := connect(), version)
    with pytest.raises(SystemExit):
        roll_back(interrupted(connect(), **{f"at_{write}": die}), "agent", "")
    for expected in (2, 1):
        roll_back(store, "agent", "")
        assert alias(store) == expected


def test_a_version_without_files_cannot_become_champion(connect, tmp_path):
    (store := connect()).client.create_model_version("agent", (tmp_path / "gone").as_uri())
    with pytest.raises(TrimtabError, match="lost its files"):
        force(store, "agent", "10", "Why not.")
    promote(store, 10)
    force(store, "agent", "1", "It has files.")
    with pytest.raises(TrimtabError, match="lost its files"):
        roll_back(store, "agent", "")
    assert alias(store) == 1


def test_an_alias_that_was_moved_in_mlflow_is_respected(connect):
    promote(store := connect(), 5)
    store.client.set_registered_model_alias("agent", "champion", "2")
    found = PromotionLog.read(store, "agent")
    assert (found.champion, found.predecessors, alias(store)) == ("2", ["5"], 2)


def test_a_deleted_ledger_is_begun_again_from_the_alias(connect):
    promote(store := connect(), 5)
    store.client.delete_run(PromotionLog.read(store, "agent").run_id)
    assert PromotionLog.read(store, "agent").champion == "5"
