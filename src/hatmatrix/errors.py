"""Exceptions, warnings, message formatting and argument validation."""

import contextlib
import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from pathlib import Path
lazy import difflib

_INTERNAL_PATH_PREFIXES = (str(Path(__file__).parent), contextlib.__file__)
_COVARIANCE_HINTS = {
    "cluster": "cov=hm.Cluster(column)",
    "time": "cov=hm.HAC(column)",
}


class HatmatrixError(Exception):
    """The base class of hatmatrix's exceptions."""


class FormulaError(HatmatrixError, ValueError):
    """A formula cannot be parsed, or is invalid."""


class DataError(HatmatrixError, ValueError):
    """The data cannot be read, or cannot be used in this formula."""


class OptionError(HatmatrixError, ValueError):
    """An option has an invalid value."""


class UnknownOptionError(OptionError, TypeError):
    """A keyword argument is not recognized."""


class UnknownNameError(HatmatrixError, KeyError):
    """No coefficient has the requested name."""

    # KeyError would put the whole message in quotes.
    __str__ = Exception.__str__


class ModelFileError(HatmatrixError, ValueError):
    """A model file cannot be written, or is not one that this version can read."""


class NeedsRowsError(HatmatrixError):
    """The operation needs the training rows, and the model file does not hold them."""


class LimitError(HatmatrixError, ValueError):
    """The input exceeds a documented limit on size or nesting depth."""


class HatmatrixWarning(UserWarning):
    """A result was produced, but it is incomplete or may be unreliable."""


def warn(message: str) -> None:
    """Issue a `HatmatrixWarning` attributed to the first stack frame outside hatmatrix."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_INTERNAL_PATH_PREFIXES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, HatmatrixWarning, stacklevel=level)


def escape_nonprintable(text: str) -> str:
    """Escape control characters, so that user text cannot emit terminal sequences."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quote(value: object, max_length: int = 60) -> str:
    """Return a user's name or value for a message: quoted, escaped and truncated."""
    text = str(value)
    text = text if len(text) <= max_length else text[: max_length - 3] + "..."
    return f"'{escape_nonprintable(text)}'"


def quote_list(values: Sequence[object], max_count: int = 8) -> str:
    """Quote the first values, and count the remainder."""
    text = ", ".join(quote(value) for value in values[:max_count])
    return text if len(values) <= max_count else f"{text} and {len(values) - max_count:,} more"


def format_count(count: int, noun: str) -> str:
    """Return text such as '1 row' or '1,200 rows'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest_name(name: object, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices`, or else lists them."""
    options = list(choices)
    by_casefold = {option.casefold(): option for option in reversed(options)}
    nearest = difflib.get_close_matches(str(name).casefold()[:200], by_casefold, n=1)
    if nearest:
        return f"Did you mean {quote(by_casefold[nearest[0]])}?"
    return f"Choose from {quote_list(options, 12)}." if options else "It is empty."


def validate_choice(option: str, value: object, choices: Sequence[str]) -> str:
    """Return the element of `choices` that equals `value`, ignoring case."""
    for choice in choices:
        if isinstance(value, str) and value.casefold() == choice.casefold():
            return choice
    raise OptionError(f"there is no {option} {quote(value)}. {suggest_name(value, choices)}")


def validate_integer(
    option: str, value: object, minimum: int, maximum: float = math.inf, alternative: str = ""
) -> int:
    """Return `value` as an int within the inclusive bounds, or raise an `OptionError`."""
    if (
        isinstance(value, Integral)
        and not isinstance(value, bool)
        and minimum <= int(value) <= maximum
    ):
        return int(value)
    bounds = f", {minimum} or more" if maximum == math.inf else f" from {minimum} to {maximum:,}"
    raise OptionError(f"{option} is {quote(value)}. Give a whole number{bounds}{alternative}.")


def validate_level(level: object) -> None:
    if not isinstance(level, float | Real) or not 0 < float(level) < 1:
        raise OptionError(
            f"level is {quote(level)}. Give a fraction between 0 and 1, such as 0.95."
        )


def validate_keywords[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to reject an unknown keyword and suggest the closest valid one."""
    code = function.__code__
    known = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        for name in keywords:
            if name not in known:
                options = [option for option in known if option != "self"]
                if "cov" in options and name in _COVARIANCE_HINTS:
                    raise UnknownOptionError(
                        f"there is no option {quote(name)}. Pass {_COVARIANCE_HINTS[name]}."
                    )
                raise UnknownOptionError(
                    f"there is no option {quote(name)}. {suggest_name(name, options)}"
                )
        return function(*arguments, **keywords)

    return wrapper


def require_column_name(option: str, name: object) -> str:
    if not isinstance(name, str):
        raise OptionError(
            f"{option} must be the name of a column, got a {type(name).__name__}. Add the values "
            "to the data, which keeps them aligned with the rows, and pass that name."
        )
    return name
