import pytest

from helpers import (
    make_env,
    make_policy,
    make_tokenizer,
    needs_bwrap,
    read_packed,
    rollouts_for,
    scripted,
    shared_data,
)
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.datasets.tasks import load_tasks
from trimtab.envs.maths.grading import is_correct
from trimtab.envs.maths.problems import read_problem
from trimtab.episodes import Group, StopReason
from trimtab.inference.base import SamplingRequest
from trimtab.inference.sampling import SequenceState
from trimtab.training.batch import build_training_batch
from trimtab.training.settings import RLSettings

CODE = PromptSettings(format="code")
TASK = read_problem({"question": "Six sevens?", "answer": 42})


def block(code):
    return f"Let me see.\n```python\n{code}\n```"


@pytest.fixture(scope="module")
def play():
    needs_bwrap()
    rollouts = rollouts_for({"name": "math"}, CODE)
    return lambda *replies: rollouts.rollout_one(scripted(*replies), TASK, 0)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *(("025", "25"), ("1000", "1,000"), ("0.5", r"\frac{1}{2}"), ("x**2 + 1", "x^2+1")),
        *(("pi/2", r"\frac{\pi}{2}"), ("203.99999999999997", "204"), ("2*sqrt(3)", r"\sqrt{12}")),
        *(
            ("(3, pi/2)", r"\left( 3, \frac{\pi}{2} \right)"),
            ("6 - 5*I", "6-5i"),
            ("(6-5j)", "6-5i"),
        ),
        *(("[-2, 1]", "1, -2"), ("1e-05", "0.00001"), ("-(1 + sqrt(5))/2", r"\frac{-1-\sqrt5}{2}")),
        *(("Interval.open(2, oo)", r"(2,\infty)"), ("(np.float64(1.0), 2)", "(1,2)")),
        ("Matrix([[1], [-2]])", r"\begin{pmatrix} 1 \\ -2 \end{pmatrix}"),
    ],
)
def test_python_output_matches_the_equivalent_latex(answer, reference):
    assert is_correct(answer, reference)
    assert not is_correct(answer, "7")


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("203.99", "204"),
        ("x**2", "2"),
        ("2**3", "2"),
        ("(2, 1)", "(1,2)"),
        ("", "0"),
        ("[4, 5]", "4"),
    ],
)
def test_a_near_miss_is_wrong(answer, reference):
    assert not is_correct(answer, reference)


def test_an_answer_is_never_run(tmp_path):
    assert not is_correct(f"open({str(tmp_path / 'made')!r}, 'w')", "1")
    assert not (tmp_path / "made").exists()


@pytest.mark.conformance
def test_the_grader_agrees_with_the_marked_gsm8k_solutions():
    def final(solution):
        return solution.rpartition("\nA:")[2].strip() if "\nA:" in solution else ""

    agreed = [
        is_correct(final(each["solution"]), final(case["ground_truth"])) == each["is_correct"]
        for case in read_packed(shared_data("math/gsm8k_model_solutions.jsonl.gz"))
        for each in case.values()
        if isinstance(each, dict)
    ]
    assert sum(agreed) >= 0.99 * len(agreed) > 0


@pytest.mark.conformance
@pytest.mark.parametrize(
    "name", ["gsm8k_test.jsonl.gz", "math500.jsonl.gz", "math_level3to5_train.parquet"]
)
def test_the_public_datasets_load_unchanged(name):
    tasks = load_tasks(make_env(name="math", tasks=str(shared_data(f"math/{name}"))))
    assert len(tasks) > 100
    assert all(task.data["problem"] and 0 < len(task.data["answer"]) < 150 for task in tasks)


def test_output_comes_back_and_final_answer_ends_the_episode(play):
    episode = play(
        block("x = 41\nprint(x)") + " It prints \\boxed{41}.",
        block("print('lost')\nprint(x)"),
        block("print('a' * 300 + 'b' * 300)"),
        block("import sympy\nfinal_answer(sympy.sqrt(42 ** 2))"),
    )
    assert [turn.observation.removeprefix("Code execution result: ") for turn in episode.turns] == [
        *("Six sevens?", "41", "NameError: name 'x' is not defined"),
        f"{'a' * 256}...{'b' * 256}",
    ]
    assert (episode.success, episode.total_reward) == (True, 1)


@pytest.mark.parametrize(
    ("reply", "won"), [(r"\boxed{41}, no, \boxed{42}", True), (r"\boxed{42", False)]
)
def test_the_last_box_counts(play, reply, won):
    episode = play(reply)
    assert (episode.success, episode.stop_reason) == (won, StopReason.DONE)


def test_a_void_turn_masks_its_episode_whose_return_still_counts(play):
    policy, settings = make_policy(), RLSettings(algorithm="grpo")
    void, won = play(block("1"), "It is 42."), play(r"\boxed{42}")
    assert (void.stop_reason, [turn.train for turn in void.turns]) == (StopReason.VOID, [False] * 2)
    for turn in (*void.turns, *won.turns):
        object.__setattr__(
            turn, "tokens", policy.chat_tokenizer.tokens_for(turn.messages, (), turn.reply)
        )
    experience = build_training_batch(
        [Group(TASK, (void, won))], policy.logprob_model, policy.logprob_model, settings, 1.0
    )
    assert len(experience.sequences) == 1
    assert experience.advantages.min() > 0.5


def test_an_episode_is_one_text_in_which_only_the_replies_are_trained(play):
    chat_tokenizer = ChatTokenizer(make_tokenizer(), CODE)
    first, second = map(chat_tokenizer.row, play(block("print(42)"), r"\boxed{42}").turns)
    assert second.ids[: len(first.ids)] == first.ids
    rest = chat_tokenizer.tokenizer.decode(second.ids[len(first.ids) :])
    assert rest == "\nCode execution result: 42\n\\boxed{42}<|end|>"
    assert sum(second.mask) == len(r"\boxed{42}") + 1


def test_sampling_stops_at_the_end_of_the_first_python_block():
    chat_tokenizer, kept = ChatTokenizer(make_tokenizer(), CODE), "```text\nno\n```\n" + block("1")
    reply = SequenceState(
        SamplingRequest((1,), 0, None, chat_tokenizer.closes_code), 0, 99, chat_tokenizer.stop_ids
    )
    for token in chat_tokenizer.encode(kept + "\nMade-up output"):
        if not reply.stop_reason:
            reply.append(token, 0.0)
    assert (chat_tokenizer.decode_reply(reply.result(0).ids), reply.stop_reason) == (
        kept,
        "end_of_reply",
    )
