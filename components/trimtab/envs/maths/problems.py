"""Reads a problem from a record of GSM8K, MATH, verl's layout or a plain table."""

import json
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from trimtab.chat.markup import BOX, last_boxed
from trimtab.episodes import Task
from trimtab.errors import DataError
from trimtab.utils.hashing import digest

_PROBLEM_FIELDS = ("problem", "question", "prompt")
_ANSWER_FIELDS = ("answer", "ground_truth", "reward_model", "solution")
_GSM8K_MARK = "####"
_BLANKS = ("", "n/a", "nan", "null")
_TYPOGRAPHY = {0x2212: "-", **{0xFF10 + digit: str(digit) for digit in range(10)}}


def read_problem(record: Mapping[str, Any]) -> Task | None:
    """None if a part is blank, as a few of MATH's answers are. Its identity is its words alone."""
    fields = {name.strip().lower(): value for name, value in record.items()}
    problem = _first(fields.get("problem"), fields.get("question"), _asked(fields.get("prompt")))
    for names in (_PROBLEM_FIELDS, _ANSWER_FIELDS):
        if not fields.keys() & names:
            raise DataError(f"it needs one of {', '.join(names)}, and has: {', '.join(record)}")
    solution = _first(fields.get("solution"))
    answer = _first(
        _ground_truth(fields.get("reward_model")),
        fields.get("answer"),
        fields.get("ground_truth"),
        last_boxed(solution),
    )
    if _GSM8K_MARK in answer:
        working, _, answer = map(str.strip, answer.rpartition(_GSM8K_MARK))
        solution = f"{working}\n{BOX}{answer}}}"
    if not problem or answer.lower() in _BLANKS:
        return None
    data = {"problem": problem, "answer": answer.translate(_TYPOGRAPHY), "solution": solution}
    kind = _first(fields.get("type"), fields.get("subject"))
    return Task(digest(problem.split()), data | ({"type": kind} if kind else {}))


def _first(*values: Any) -> str:
    return next(filter(None, map(_as_text, values)), "")


def _as_text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _as_text(value[0])
    if isinstance(value, float):  # Spreadsheets save 18 as 18.0, and Python writes 1e-05.
        return f"{Decimal(repr(value)).normalize():f}"
    return str(value).strip() if type(value) in (str, int) else ""


def _asked(prompt: Any) -> Any:
    if not isinstance(prompt, list):
        return prompt
    chat = [{k.lower(): v for k, v in each.items()} for each in prompt if isinstance(each, dict)]
    asked = [each.get("content") for each in chat if str(each.get("role")).lower() == "user"]
    return asked[-1] if asked else None


def _ground_truth(reward_model: Any) -> Any:
    if isinstance(reward_model, str):
        with suppress(ValueError):
            reward_model = json.loads(reward_model)
    return reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
