import pytest

from trimtab.errors import BusyError
from trimtab.utils.files import atomic_write, write_text
from trimtab.utils.hashing import digest_path
from trimtab.utils.locks import hold_lock, lock_database_creation


def crash_while_writing(target):
    with atomic_write(target) as draft:
        write_text(draft / "weights", "half")
        raise OSError("disk full")


def test_a_failed_write_leaves_the_old_folder_and_no_litter(tmp_path):
    write_text(tmp_path / "model/weights", "old")
    with pytest.raises(OSError, match="disk full"):
        crash_while_writing(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert (tmp_path / "model/weights").read_text() == "old"


def test_what_a_killed_write_left_does_not_reach_the_next(tmp_path):
    write_text(tmp_path / ".model.partial/stale", "")
    write_text(tmp_path / "model/old", "")
    with atomic_write(tmp_path / "model") as draft:
        write_text(draft / "new", "")
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "new"]


def test_a_folders_hash_covers_names_and_contents_but_not_its_place(tmp_path):
    for path, text in [("a/x", "1"), ("b/x", "1"), ("c/y", "1"), ("d/x", "2")]:
        write_text(tmp_path / path, text)
    a, b, c, d = (digest_path(tmp_path / name) for name in "abcd")
    assert a == b
    assert len({a, c, d}) == 3


def test_a_lock_names_its_holder_and_is_free_afterwards(tmp_path):
    lock = tmp_path / "lock"
    with hold_lock(lock, "Here"), pytest.raises(BusyError, match=r"Here is busy: process \d+"):
        hold_lock(lock, "Here", timeout=0).__enter__()
    with hold_lock(lock, "Here", timeout=0):
        assert lock.exists()


def test_only_a_database_whose_creation_broke_off_is_thrown_away(tmp_path):
    database = tmp_path / "a.db"

    def open_and_crash():
        with lock_database_creation(database):
            database.touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_and_crash()
    with lock_database_creation(database):
        assert not database.exists()
        database.write_text("runs")
    with pytest.raises(KeyboardInterrupt):
        open_and_crash()
    with lock_database_creation(database):
        assert database.read_text() == "runs"
