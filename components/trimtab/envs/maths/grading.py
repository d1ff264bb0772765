"""Compares an answer with the reference, by math-verify. Its time limits need the main thread."""

import logging
from typing import Any

from trimtab.envs.maths.python_forms import as_latex
from trimtab.markup import BOX

_MAX_CHARACTERS = 1000


def is_correct(answer: str, reference: str) -> bool:
    from math_verify import verify

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # It warns of each time-out.
    if not answer.strip() or len(answer) > _MAX_CHARACTERS:
        return False
    if answer.strip() == reference.strip():
        return True
    gold, forms = _parse(reference), dict.fromkeys([answer, as_latex(answer)])
    return any(verify(gold, _parse(form)) for form in forms if form)


def _parse(text: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    return list(map(_with_real_symbols, parse(f"{BOX}{text}}}", [LatexExtractionConfig()])))


def _with_real_symbols(parsed: Any) -> Any:
    """math-verify takes `5i` for real and `5 i` for complex, and then finds them unequal."""
    import sympy

    others = [each for each in getattr(parsed, "free_symbols", ()) if each.is_real is False]
    if not others:
        return parsed
    with sympy.evaluate(False):
        return parsed.xreplace({each: sympy.Symbol(each.name, real=True) for each in others})
