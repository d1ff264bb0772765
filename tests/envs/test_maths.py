from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
from trimtab.errors import DataError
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


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *((r"35\%", "35"), ("35", "35%"), ("0.35", r"35\%"), (r"12.5\,\%", r"\frac{1}{8}")),
        *((r"33\frac{1}{3}\%", r"\frac{100}{3}"), (r"10\%, 20\%", "20, 10")),
        *(("0.0000003", "3E-07"), (r"3\times10^{-7}", "0.0000003"), ("1e+23", "10^{23}")),
        *(("3.3333333333333335e-08", r"\frac{1}{30000000}"), ("0.333333", r"\frac13")),
        *((r"2^{-100}", r"\frac{1}{4^{50}}"), (r"(1-\sqrt2)(1+\sqrt2)+1, 3", "0, 3")),
        *(("18 dollars", r"\$18"), ("€18", "18"), ("90°", r"90^\circ"), (r"1\,000", "1000")),
        *(("1 1/2", "1.5"), ("5 million", "5000000"), ("5 meters", r"5\text{ m}"), ("5cm", "5")),
        *(("2 m", "2m"), ("101", "101_2"), ("True", "true"), ("B", r"\text{(B)}"), ("yx", "xy")),
        *(("04:30", "4:30"), ("x<3", r"(-\infty,3)"), ("5th", "5")),
        *(("1234.5", "1,234.5"), ("1234.5", "1.2345E+03"), ("-2500", "-2\xa0500")),
        ("1.5", "\uff11\uff0e\uff15"),
    ],
)
def test_a_right_answer_wins_in_any_notation(answer, reference):
    assert is_correct(answer, reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *(("0.0000001", "0.0000003"), ("0.0001231", "0.0001234"), ("0.0000001", "0.0")),
        *((r"1.6\times10^{-19}", r"3.2\times10^{-19}"), ("2^{-100}", "2^{-101}")),
        *((r"\frac{1}{2004!}", r"\frac{1}{2006!}"), ("(0.0000001, 1)", "(0.0000003, 1)")),
        *(("1000000000001.5", "1000000000000"), (r"0.35\%", r"35\%"), ("3500", r"35\%")),
        *(("2", "2c"), ("3s", "3"), ("a +", "a + b + c"), ("2 3", "5"), ("1 000", "0")),
        *((r"5 \text{ or } \frac{1}{2}", "5"), (r"5\text{ or 6}", "5"), ("5 or more", "5")),
        *((r"5\text{ cm}", r"5\text{ m}"), ("5 billion", "5 million"), ("101_2", "101_3")),
        *(("4:30", "2:15"), ("4:30 am", r"4:30\text{ p.m.}"), ("2024-01-02", "2024-02-01")),
        *(("on", "no"), ("listen", "silent"), (r"x = \text{odd}", r"x = \text{even}")),
    ],
)
def test_a_wrong_answer_loses_in_any_notation(answer, reference):
    assert not is_correct(answer, reference)


@settings(max_examples=15)
@given(st.integers(1, 999), st.integers(1, 999), st.integers(-30, 12))
def test_numbers_of_any_size_are_equal_only_to_themselves(first, second, power):
    reference = f"{Decimal(second).scaleb(power):f}"
    for digits in (first, second):
        for answer in (repr(float(f"{digits}e{power}")), rf"{digits} \times 10^{{{power}}}"):
            assert is_correct(answer, reference) == (digits == second), answer


@pytest.mark.parametrize(
    "answer", ["proof", r"\text{Proof.}", "notfound", "#DIV/0!", "?", "-", "TBD", "x\n#### n/a"]
)
def test_a_record_with_a_placeholder_for_its_answer_is_left_out(answer):
    assert read_problem({"problem": "Show it.", "answer": answer}) is None


def test_short_answers_that_are_no_placeholders_are_kept():
    for answer in ("0", 0, "<", "none", "no solution", False, "(B)", "(1,200)"):
        assert read_problem({"problem": "?!", "answer": answer}).data["answer"] == str(answer)
    with pytest.raises(DataError, match="minus sign first"):
        read_problem({"problem": "What is owed?", "answer": "(2500)"})


@pytest.mark.parametrize("answer", ["1.234,5", "-1\xa0234,5", "1.000.000"])
def test_an_answer_with_european_separators_is_refused(answer):
    with pytest.raises(DataError, match=r"Write a number as 1234\.5"):
        read_problem({"problem": "How many?", "answer": answer})


def test_a_problem_has_one_id_however_its_accents_are_encoded():
    composed, decomposed = ({"problem": f"Zo{e}?", "answer": "1"} for e in ("\xeb", "e\u0308"))
    assert read_problem(composed).id == read_problem(decomposed).id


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
    policy, grpo = make_policy(), RLSettings(algorithm="grpo")
    void, won = play(block("1"), "It is 42."), play(r"\boxed{42}")
    assert (void.stop_reason, [turn.train for turn in void.turns]) == (StopReason.VOID, [False] * 2)
    for turn in (*void.turns, *won.turns):
        object.__setattr__(
            turn, "tokens", policy.chat_tokenizer.tokens_for(turn.messages, (), turn.reply)
        )
    experience = build_training_batch(
        [Group(TASK, (void, won))], policy.logprob_model, policy.logprob_model, grpo, 1.0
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
