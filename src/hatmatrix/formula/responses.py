"""Several responses: ``cbind(a, b) ~ x`` is the formulas ``a ~ x`` and ``b ~ x``."""

from collections import Counter
from contextlib import suppress

from hatmatrix.errors import FormulaError, quote
from hatmatrix.formula.grammar import parse_formula


def has_several_responses(text: object) -> bool:
    if not isinstance(text, str) or "cbind" not in text:
        return False
    sides = parse_formula(text)
    return len(sides) == 2 and sides[0].is_call_to("cbind")


def split_responses(text: str) -> dict[str, str]:
    """Return the formula of each response in ``cbind()``, by its keyword or else its text."""
    call = parse_formula(text)[0]
    labels = [key or node.label for key, node in zip(call.keywords, call.children, strict=True)]
    if not labels:
        raise FormulaError("cbind() has no responses. List them, as in 'cbind(a, b) ~ x'.")
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise FormulaError(f"the response {quote(label)} is repeated in cbind(). List it once.")
    right = _get_right_side(text)
    return {key: f"{node.text} ~{right}" for key, node in zip(labels, call.children, strict=True)}


def _get_right_side(text: str) -> str:
    """Return the text after the '~' that is not inside quotes, as it was typed."""
    index = -1
    while True:
        index = text.index("~", index + 1)
        with suppress(FormulaError):
            parse_formula(text[:index])
            return text[index + 1 :]
