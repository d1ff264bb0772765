"""Compares an answer with the reference using math-verify, after rewriting Python as LaTeX."""

import ast
import logging
import math
from decimal import Decimal
from typing import Any

from trimtab.chat.markup import BOX

_MAX_CHARACTERS = 1000
_DIGITS = 12  # Fewer than a float holds, so that 203.99999999999997 rounds to 204.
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
    from math_verify import verify

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # It warns about every timeout.
    if not answer.strip() or len(answer) > _MAX_CHARACTERS:
        return False
    if answer.strip() == reference.strip():
        return True
    gold, forms = _parse(reference), dict.fromkeys([answer, _python_to_latex(answer)])
    return any(verify(gold, _parse(form)) for form in forms if form)


def _parse(text: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    return list(map(_with_real_symbols, parse(f"{BOX}{text}}}", [LatexExtractionConfig()])))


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
        rounded = value if value.is_integer() else f"{value:.{_DIGITS}g}"
        return f"{Decimal(rounded).normalize():f}"
    if type(value) is int:
        return str(value)
    raise ValueError(value)
