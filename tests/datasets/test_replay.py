import random

from trimtab.datasets.replay import hash_task, mix_with_earlier
from trimtab.episodes import Task


def mix_of(count, trained_on, *arguments):
    tasks = [Task(str(number), {}) for number in range(count)]
    mix = mix_with_earlier(tasks, lambda task: task.id, set(map(str, trained_on)), *arguments)
    return [int(task.id) for task in mix.new], [int(task.id) for task in mix.earlier], mix.left_out


def test_a_mix_keeps_to_its_limit_and_accounts_for_every_new_item():
    rng = random.Random(0)
    for _ in range(300):
        count, limit, replay = rng.randint(1, 300), rng.randint(1, 300), rng.choice([0, 0.25, 0.9])
        seen = set(rng.sample(range(count), rng.choice([0, count, rng.randint(0, count)])))
        new, earlier, left_out = mix_of(count, seen, replay, limit, rng.randint(0, 999))
        assert 0 < len({*new, *earlier}) == len(new) + len(earlier) <= limit
        assert seen.isdisjoint(new)
        assert seen.issuperset(earlier)
        assert len(new) + left_out == count - len(seen)
        assert bool(new) == (len(seen) < count)
        assert not left_out or len(new) + len(earlier) >= limit - 1 / (1 - replay)


def test_a_task_is_new_if_its_fields_change_but_not_when_it_is_stored():
    task = Task("1", {"answer": (4, 2), "prices": {2: 5, 10: 1}})
    assert hash_task(task) == hash_task(Task("1", {"prices": {"10": 1, "2": 5}, "answer": [4, 2]}))
    assert hash_task(task) != hash_task(Task("1", task.data | {"answer": (4, 3)}))


def test_the_share_of_earlier_items():
    def sizes(count, *arguments):
        return tuple(map(len, mix_of(count, range(1000), *arguments)[:2]))

    assert sizes(1300, 0.25) == (300, 100)
    assert sizes(1300, 0) == (300, 0)
    assert sizes(1003, 0.5) == (3, 61)
    assert sizes(9000, 0.5, 400) == (200, 200)
    assert sizes(1000, 0.5, 400) == (0, 400)


def test_another_draw_changes_the_mix_only_if_new_items_were_left_out():
    assert mix_of(300, range(200), 0.5, 400, 0) == mix_of(300, range(200), 0.5, 400, 250)
    assert mix_of(300, range(200), 0.5, 100, 250)[0] == list(range(250, 300))
