"""Reads maths problems from records in GSM8K's, MATH's or verl's layout, or a plain table."""

import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from trimtab.chat.markup import BOX, last_boxed
from trimtab.envs.maths.notation import TYPOGRAPHY
from trimtab.episodes import Task
from trimtab.errors import DataError
from trimtab.utils.hashing import digest

_PROBLEM_FIELDS = ("problem", "question", "prompt")
_ANSWER_FIELDS = ("answer", "ground_truth", "reward_model", "solution")
_GSM8K_MARK = "####"
# What datasets and spreadsheets have where there is no answer to check.
_PLACEHOLDER = re.compile(
    r"[-\u2013\u2014?.…_]*|n/a|<?na>?|nan|null|tbd|todo|unknown|missing|not ?found|"
    r"proofs?|prove[dn]?|q\.?e\.?d|see (?:the )?(?:solution|proof|above|below)|"
    r"#(?:n/a|div/0!|value!|ref!|name\?|num!|null!|error!)",
    re.IGNORECASE,
)
_TEXT_COMMAND = re.compile(r"\\text\{(.*)\}")
_ACCOUNTING_MINUS = re.compile(r"\((?:\d{3,}|\d+\.\d+)\)|\d[\d.,]*-")
# math-verify would read 1.234,5 as a list of two numbers.
_EUROPEAN_NUMBER = re.compile(r"-?[1-9]\d{0,2}(?:(?:[.\s]\d{3})+,\d+|(?:\.\d{3}){2,})")


def read_problem(record: Mapping[str, Any]) -> Task | None:
    """Returns the record's task, whose id is a hash of the problem's words.

    It returns None if the problem or the answer is blank, or is a placeholder such as `proof`.
    """
    fields = {name.strip().lower(): value for name, value in record.items()}
    problem = _first_text(
        fields.get("problem"), fields.get("question"), _last_user_message(fields.get("prompt"))
    )
    for names in (_PROBLEM_FIELDS, _ANSWER_FIELDS):
        if not fields.keys() & names:
            raise DataError(f"it needs one of {', '.join(names)}, and has: {', '.join(record)}")
    solution = _first_text(fields.get("solution"))
    answer = _first_text(
        _ground_truth(fields.get("reward_model")),
        fields.get("answer"),
        fields.get("ground_truth"),
        last_boxed(solution),
    )
    if _GSM8K_MARK in answer:
        working, _, answer = map(str.strip, answer.rpartition(_GSM8K_MARK))
        solution = f"{working}\n{BOX}{answer}}}"
    if _is_placeholder(problem) or _is_placeholder(answer):
        return None
    if _ACCOUNTING_MINUS.fullmatch(answer):
        raise DataError(f"its answer is {answer}. Write a plain number, with any minus sign first")
    if _EUROPEAN_NUMBER.fullmatch(answer):
        raise DataError(
            f"its answer is {answer}. Write a number as 1234.5, or a list with a space after commas"
        )
    data = {"problem": problem, "answer": answer.translate(TYPOGRAPHY), "solution": solution}
    task_type = _first_text(fields.get("type"), fields.get("subject"))
    words = unicodedata.normalize("NFC", problem).split()  # An accent has two encodings.
    return Task(digest(words), data | ({"type": task_type} if task_type else {}))


def _is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(_TEXT_COMMAND.sub(r"\1", text.strip("$")).strip(" .")))


def _first_text(*values: Any) -> str:
    return next(filter(None, map(_as_text, values)), "")


def _as_text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _as_text(value[0])
    if isinstance(value, float):  # Spreadsheets save 18 as 18.0, and Python writes 1e-05.
        return f"{Decimal(repr(value)).normalize():f}"
    return str(value).strip() if type(value) in (str, int, bool) else ""


def _last_user_message(prompt: Any) -> Any:
    if not isinstance(prompt, list):
        return prompt
    chat = [{k.lower(): v for k, v in each.items()} for each in prompt if isinstance(each, dict)]
    contents = [each.get("content") for each in chat if str(each.get("role")).lower() == "user"]
    return contents[-1] if contents else None


def _ground_truth(reward_model: Any) -> Any:
    if isinstance(reward_model, str):
        with suppress(ValueError):
            reward_model = json.loads(reward_model)
    return reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
