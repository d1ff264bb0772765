"""Compares an answer with the reference using math-verify, after rewriting Python as LaTeX."""

import ast
import logging
import math
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

from trimtab.chat.markup import BOX
from trimtab.envs.maths.notation import Quantity

_MAX_CHARACTERS = 1000
_DIGITS = 12  # Fewer than a float holds, so that 203.99999999999997 rounds to 204.
_SECONDS = 5
_PRECISION, _EXACT_TOLERANCE, _DECIMAL_TOLERANCE = 40, 1e-30, 1e-4
_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mbox)\b|[{}()\s.]")
_WORD = re.compile(r"\\text|[a-z]{4}|^(?:yes|no|odd)$", re.IGNORECASE)
_TIME, _DATE = re.compile(r"[012]?\d:[0-5]\d"), re.compile(r"\d{4}-\d\d-\d\d")
_NAMES = {"pi": r"\pi", "E": "e", "I": "i", "oo": r"\infty", "inf": r"\infty", "theta": r"\theta"}
_OPERATORS = {
    ast.Add: "{} + {}",
    ast.Sub: "{} - ({})",
    ast.Mult: r"({}) \cdot ({})",
    ast.Div: r"\frac{{{}}}{{{}}}",
    ast.Pow: "({})^{{{}}}",
}
_FUNCTIONS = {
    ("sqrt", 1): r"\sqrt{{{}}}",
    ("exp", 1): "e^{{{}}}",
    ("log", 1): r"\ln({})",
    ("Abs", 1): "|{}|",
    ("Fraction", 2): r"\frac{{{}}}{{{}}}",
    ("Interval", 2): "[{}, {}]",
    ("open", 2): "({}, {})",
    ("Lopen", 2): "({}, {}]",
    ("Ropen", 2): "[{}, {})",
    ("Union", 2): r"{} \cup {}",
    ("Eq", 2): "{} = {}",
    **{(name, 1): rf"\{name}({{}})" for name in ("sin", "cos", "tan", "cot", "sec", "csc")},
    **{(name, 1): "{}" for name in ("float64", "int64", "Decimal")},
}


def is_correct(answer: str, reference: str) -> bool:
    """Returns whether `answer`, in LaTeX or as Python prints it, equals `reference`.

    Call it on the main thread, which math-verify's timeouts need.
    """
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # It warns about every timeout.
    if not answer.strip() or len(answer) > _MAX_CHARACTERS:
        return False
    if answer.strip() == reference.strip():
        return True
    given, expected = Quantity.of(answer), Quantity.of(reference)
    if given.conflicts_with(expected):
        return False
    if (verdict := _compare_as_text(given.value, expected.value)) is not None:
        return verdict
    forms = dict.fromkeys([*given.readings(expected), _python_to_latex(given.value)])
    golds = list(map(_parse, expected.readings(given)))
    return any(_are_equal(gold, _parse(form)) for form in forms if form for gold in golds)


def _compare_as_text(answer: str, reference: str) -> bool | None:
    """Compares words, times and dates, which math-verify reads as products, ratios and sums."""
    words = [_MARKUP.sub("", text).lower() for text in (answer, reference)]
    if all(map(str.isalpha, words)) and _WORD.search(reference):
        return words[0] == words[1]
    if _DATE.fullmatch(reference) or (_TIME.fullmatch(reference) and _TIME.fullmatch(answer)):
        return answer.lstrip("0") == reference.lstrip("0")
    return None


def _are_equal(gold: list[Any], answer: list[Any]) -> bool:
    from math_verify import verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    if not verify(gold, answer, allow_set_relation_comp=True):
        return False
    try:
        return bool(timeout(_SECONDS)(_numbers_agree)(gold[0], answer[0]))
    except TimeoutException:
        return False


def _numbers_agree(gold: Any, answer: Any) -> bool:
    """Compares numbers by their ratio. math-verify takes any two small numbers for equal."""
    import sympy

    if gold == answer:
        return True
    sides = [_numbers_in(gold), _numbers_in(answer)]
    if len(sides[0]) != len(sides[1]):
        return True
    is_rounded = any(number.has(sympy.Float) for side in sides for number in side)
    tolerance = _DECIMAL_TOLERANCE if is_rounded else _EXACT_TOLERANCE
    # math-verify has already checked the order, where it matters.
    try:
        sizes = [
            [abs(each.doit().evalf(_PRECISION, strict=True)) for each in side] for side in sides
        ]
    except sympy.PrecisionExhausted:  # Its terms cancel, so it has no size to compare.
        return True
    if not all(size.is_Number and size.is_finite for side in sizes for size in side):
        return True
    pairs = zip(*map(sorted, sizes), strict=True)
    return all(abs(a - b) <= tolerance * max(a, b) for a, b in pairs)


def _numbers_in(parsed: Any) -> list[Any]:
    """Returns the finite numbers that an answer is, or that it lists or assigns to a variable."""
    import sympy

    if isinstance(parsed, sympy.MatrixBase):
        parts = list(parsed)
    elif isinstance(parsed, sympy.Expr):
        return [parsed] if parsed.is_number and not parsed.is_infinite else []
    elif isinstance(parsed, sympy.Rel):
        parts = list(parsed.args) if any(side.is_Symbol for side in parsed.args) else []
    else:
        parts = list(getattr(parsed, "args", ()))
    return [number for part in parts for number in _numbers_in(part)]


def _parse(text: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    # Its own removal of units would turn 2c into 2, and `5 \text{ or } \frac{1}{2}` into 5.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    parsed = parse(f"{BOX}{text}}}", [LatexExtractionConfig(normalization_config=normalization)])
    return list(map(_with_real_symbols, parsed))


def _with_real_symbols(parsed: Any) -> Any:
    """Makes all symbols real, since math-verify reads `5i` as real but `5 i` as complex."""
    import sympy

    others = [each for each in getattr(parsed, "free_symbols", ()) if each.is_real is False]
    if not others:
        return parsed
    with sympy.evaluate(False):
        return parsed.xreplace({each: sympy.Symbol(each.name, real=True) for each in others})


def _python_to_latex(printed: str) -> str | None:
    """Rewrites a printed Python or SymPy value as LaTeX without evaluating it, or returns None."""
    try:
        return _latex(ast.parse(printed.strip(), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError):
        return None


def _latex(node: ast.expr) -> str:
    match node:
        case ast.Constant(value):
            return _number(value)
        case ast.Name(name):
            return name if len(name) == 1 and name not in _NAMES else _NAMES[name]
        case ast.UnaryOp(ast.USub(), operand):
            return (
                f"-({_latex(operand)})" if isinstance(operand, ast.BinOp) else f"-{_latex(operand)}"
            )
        case ast.BinOp(left, operator, right):
            return _OPERATORS[type(operator)].format(_latex(left), _latex(right))
        case ast.Call(ast.Name("Matrix"), [ast.List(rows)]):
            cells = (" & ".join(map(_latex, getattr(row, "elts", [row]))) for row in rows)
            return r"\begin{pmatrix}" + r" \\ ".join(cells) + r"\end{pmatrix}"
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments, []):
            return _FUNCTIONS[name, len(arguments)].format(*map(_latex, arguments))
        case ast.Tuple(items):
            return f"({', '.join(map(_latex, items))})"
        case ast.List(items) | ast.Set(items):
            return ", ".join(map(_latex, items))
    raise ValueError(node)


def _number(value: object) -> str:
    if isinstance(value, complex):
        return f"{_number(value.imag)} i"
    if isinstance(value, float) and math.isfinite(value):
        digits = max(_DIGITS, len(f"{value:.2f}"))  # A large number keeps its fraction.
        rounded = value if value.is_integer() else f"{value:.{digits}g}"
        return f"{Decimal(rounded):f}"
    if type(value) is int:
        return str(value)
    raise ValueError(value)
