"""A file's reading options, and the role of a column in a formula."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from hatmatrix.errors import OptionError, quote

type Role = Literal["number", "label", "text", "any"]
"""How a column is used: in arithmetic, as categories, as text, or as whatever it holds."""


@dataclass(frozen=True)
class File:
    """A data file, with options that resolve ambiguities in its contents.

    Parameters
    ----------
    path : str or path
        Taken literally, never as a pattern or a URL. ``"-"`` is standard input.
    encoding : str, optional
        Needed only for text that is not UTF-8, UTF-16 or cp1252.
    sheet : str or int, optional
        A workbook's sheet, by name or by position counted from 1.
    decimal : {".", ","}, optional
        The decimal separator, for columns such as ``1,234`` that do not show it.
    date_format : str, optional
        A pattern such as ``"%d/%m/%Y"``, for dates that do not show their order.
    missing : str, number or sequence of them
        Values that mean "missing" in every column, in addition to the default tokens.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    encoding: str | None = None
    sheet: str | int | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: Sequence[str | float] | str | float = ()

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise OptionError(f"a file's path must be text or a Path, not {quote(self.path)}.")
        if self.encoding is not None and not _is_text_encoding(self.encoding):
            raise OptionError(
                f"encoding (--encoding) {quote(self.encoding)} is unknown. "
                "Give a name such as 'utf-8', 'cp1250' or 'shift_jis'."
            )
        if isinstance(self.sheet, bool) or not isinstance(self.sheet, str | int | None):
            raise OptionError(
                f"sheet (--sheet) must be a name or a position from 1, not {quote(self.sheet)}."
            )
        if self.decimal not in (None, ".", ","):
            raise OptionError(f"decimal (--decimal) must be '.' or ',', not {quote(self.decimal)}.")
        if self.date_format is not None and "%" not in str(self.date_format):
            raise OptionError(
                "date_format (--date-format) must be a pattern such as '%d/%m/%Y', "
                f"not {quote(self.date_format)}."
            )
        object.__setattr__(self, "missing", self.missing_texts)

    @property
    def missing_texts(self) -> tuple[str, ...]:
        """The values of `missing`, as they would be written in a file."""
        is_collection = isinstance(self.missing, list | tuple | set | frozenset)
        values: Any = self.missing if is_collection else [self.missing]
        if not all(isinstance(value, str | int | float) for value in values):
            raise OptionError(
                f"missing (--missing) must list text or numbers, not {quote(self.missing)}."
            )
        return tuple(str(value).strip() for value in values)


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except LookupError, TypeError, ValueError:
        return False
    return True
