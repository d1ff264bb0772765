"""The adapters for reasoning-gym and TextArena, against the real packages."""

import json
import random
import re
import socket
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import pytest

from helpers import make_env
from trimtab.datasets.settings import TaskSettings
from trimtab.datasets.tasks import load_tasks, split_tasks
from trimtab.envs.adapters import reasoning_gym as gym_adapter
from trimtab.envs.adapters import textarena as arena_adapter
from trimtab.episodes import Task
from trimtab.errors import SettingsError
from workspaces import STAGES, call_here, make_workspace, read, run_stages

pytestmark = pytest.mark.skipif(
    not (find_spec("reasoning_gym") and find_spec("textarena")), reason="make extras"
)
NONSENSE = ("", "xyzzy", "nan", "[]", "é√ {[(\"'")


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_: pytest.fail(f"looked up {host}"))


def questions(datasets):
    return make_env(name="reasoning_gym", datasets=datasets)


def games(names):
    return make_env(name="textarena", games=names)


def first_tasks(env, count=1):
    """Returns them as a task list gives them back."""
    found = islice(env.tasks(), count)
    return [Task(task.id, json.loads(json.dumps(task.data, allow_nan=False))) for task in found]


def source_of(package):
    return Path(find_spec(package).origin).parent


def test_every_dataset_rewards_its_oracle_and_runs_no_answer(tmp_path, monkeypatch):
    from reasoning_gym.factory import DATASETS

    monkeypatch.chdir(tmp_path)
    programs = ["open('ran', 'w')", "[open('ran', 'w')]", "sin(x)*S(\"open('ran', 'w')\")"]
    without_expert = []
    for name in sorted(DATASETS.keys() - gym_adapter.REFUSED):
        (task,) = first_tasks(env := questions({name: {"size": 10}}))
        assert env.reset(task, 0).text == task.data["question"]
        if (answer := env.expert_action()) is None:
            without_expert.append(name)
        else:
            assert env.step(answer).success, name
        for step in map(env.step, [*NONSENSE, *programs]):
            assert (step.done, step.success, 0 <= step.reward < 1) == (True, False, True), name
        assert not list(tmp_path.iterdir()), name
    expected = ["boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"]
    assert without_expert == expected


def test_every_scorer_that_evaluates_its_answer_is_known():
    evaluates = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    files = source_of("reasoning_gym").glob("*/*.py")
    found = {path.stem for path in files if evaluates.search(path.read_text())}
    assert found == {*gym_adapter._EXACT_MATCH, *gym_adapter._FORMULAS} - {"complex_arithmetic"}


def test_questions_and_rewards_are_the_packages_own():
    import reasoning_gym

    options = {"chain_sum": {"max_terms": 3, "seed": 5}, "simple_integration": {"seed": 5}}
    tasks = first_tasks(env := questions(options), 6)
    assert [task.data["type"] for task in tasks] == [*options] * 3
    for index, task in enumerate(tasks):
        dataset = reasoning_gym.create_dataset(name := task.data["type"], **options[name])
        entry = dataset[index // 2]
        assert env.reset(task, 0).text == entry["question"]
        for answer in (f"{entry['answer']} + 1", f"({entry['answer']})", "7"):
            assert env.step(answer).reward == dataset.score_answer(answer, entry)


@pytest.mark.parametrize(
    ("section", "count"),
    [
        ({"name": "reasoning_gym", "datasets": {"count_bits": {"max_n": 40, "size": 400}}}, 40),
        ({"name": "textarena", "games": ["GuessTheNumber-v0", "GuessTheNumber-v0-train"]}, 20),
    ],
)
def test_seeds_that_give_the_same_problem_are_one_task(section, count):
    lists = split_tasks(make_env(**section), TaskSettings(validation_share=0.25, test_share=0.25))
    ids = [task.id for tasks in lists.values() for task in tasks]
    assert len(ids) == len(set(ids)) == count


def test_a_dataset_that_depends_on_the_hash_seed_says_so(messages, monkeypatch):
    for seed in ("random", "0"):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        load_tasks(questions(["chain_sum", "ransom_note"]), messages)
    assert [text.split()[0] for text in messages.texts] == ["ransom_note"]


def test_every_game_starts_and_survives_nonsense():
    from textarena.envs.registration import ENV_REGISTRY

    files = source_of("textarena").glob("envs/*/env.py")
    alone = {path.parent.name for path in files if "SinglePlayerState" in path.read_text()}
    assert alone | {"BabyAiText"} == {*arena_adapter.PLAYABLE, *arena_adapter.REFUSED}
    names = {
        ENV_REGISTRY[name].entry_point: name for name in [*arena_adapter.playable_games()][::-1]
    }
    assert len(names) == len(arena_adapter.PLAYABLE)
    for name in names.values():
        (task,) = first_tasks(env := games(name))
        assert first_tasks(games(name)) == [task], name
        assert env.reset(task, 0).goal, name
        steps = (env.step(action) for action in NONSENSE * 2)
        assert not next((step for step in steps if step.done), env.step("")).success, name


def test_games_that_share_a_process_play_as_textarena_does_alone():
    import textarena

    moves, expected = ["left", "up", "right", "down"] * 3, []
    for seed in range(2):
        game = textarena.make("2048-v0-raw")
        game.reset(num_players=1, seed=seed)
        for move in moves:
            assert not game.step(f"[{move}]")[0]
        expected.append(game.get_observation()[1][-1][1])
    before, envs = random.getstate(), [games("2048-v0") for _ in expected]
    for env, task in zip(envs, first_tasks(envs[0], 2), strict=True):
        env.reset(task, 0)
    steps = [env.step(move) for move in moves for env in envs]
    assert random.getstate() == before
    for step, board in zip(steps[-2:], expected, strict=True):
        assert step.observation.text.endswith(board)


def test_a_game_is_won_with_or_without_brackets_and_lost_by_two_invalid_moves():
    (task,) = first_tasks(env := games({"TowerOfHanoi-v0": {"num_disks": 2}}))
    start = env.reset(task, 0)
    assert "2 disks" in start.goal
    steps = [env.step(move) for move in ("A B", "[A C]", "B C")]
    assert [(step.reward, step.done, step.success) for step in steps] == [
        (0, False, False),
        (0, False, False),
        (1, True, True),
    ]
    env.reset(task, 0)
    warned, lost = env.step("B C"), env.step("B C")
    assert "invalid move" in warned.observation.text
    assert warned.observation.text.endswith(start.text)
    assert (warned.done, lost.done, lost.success) == (False, True, False)


@pytest.mark.parametrize(
    ("make", "chosen", "message"),
    [
        (questions, "chain_sun", "Did you mean 'chain_sum'"),
        (questions, {"chain_sum": {"max_term": 3}}, "Did you mean 'max_terms'"),
        (questions, {"chain_sum": {"max_terms": 0}}, "env.datasets.chain_sum: .*max_terms"),
        (questions, ["chain_sum", "codeio"], "outside any sandbox"),
        (questions, "composite", "Name those instead"),
        (games, "Sudoku", "Did you mean 'Sudoku-v0'"),
        (games, {"Sudoku-v0": {"clue": 70}}, "Did you mean 'clues'"),
        (games, "Chess-v0", "several players"),
        (games, "Codenames-v0", "several players"),
        (games, "Wordle-v0", "downloads"),
        (games, "TwentyQuestions-v0", "calls a model"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(make, chosen, message):
    for start in (make(chosen).prepare, lambda: first_tasks(make(chosen), 2)):
        with pytest.raises(SettingsError, match=message):
            start()


def test_a_task_file_can_choose_the_problems(tmp_path):
    record = {"type": "chain_sum", "question": "1 + 2 =", "answer": 3}
    (path := tmp_path / "tasks.jsonl").write_text(json.dumps(record))
    env = make_env(name="reasoning_gym", datasets="chain_sum", tasks=path)
    env.reset(*load_tasks(env), 0)
    assert env.step("3").success
    path.write_text(json.dumps({"type": "2048-v0", "seed": 0}))
    env = make_env(name="textarena", games="2048-v0", tasks=path)
    assert load_tasks(env) == first_tasks(games("2048-v0"))


@pytest.mark.slow
def test_games_pass_check_env(tmp_path):
    env = {"name": "textarena", "games": ["Mastermind-v0", "2048-v0", "Minesweeper-v0"]}
    shown = call_here(make_workspace(tmp_path / "games", env=env), "check-env", "--tasks=3").output
    assert "the same seed and actions give the same outcome" in shown


@pytest.mark.slow
def test_several_datasets_go_through_the_pipeline_and_are_scored_apart(tmp_path):
    folder = make_workspace(
        tmp_path / "questions",
        env={"name": "reasoning_gym", "datasets": ["chain_sum", "count_bits"]},
        rollout={"max_reply_tokens": 24},
        tasks={"train": 8, "validation": 2, "test": 8},
        collect={"source": "expert", "tasks": 8, "attempts": 1},
        validate_demos={"min_episodes": 1},
        sft={"engine": "torch"},
        validate_rollouts={"groups": 1, "min_valid_format": 0, "max_truncated": 1}
        | {"min_contrast": 0},
        rl={"engine": "torch", "iterations": 1, "groups": 1, "group_size": 2},
    )
    run_stages(folder, *STAGES)
    assert read(folder / "reports/collect.json")["kept"] == 8
    result = read(folder / "reports/evaluation.json")["rl"]
    assert (set(result["by_type"]), result["errors"]) == ({"chain_sum", "count_bits"}, 0)
