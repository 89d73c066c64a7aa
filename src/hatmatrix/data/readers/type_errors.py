"""Keep a column of numbers or dates from becoming a factor because of some invalid values."""

import re

from hatmatrix.data.readers.evaluation import Evaluation
from hatmatrix.data.readers.text_column import TextColumn
from hatmatrix.data.readers.tokens import is_number_like
from hatmatrix.errors import DataError, LimitError, escape_nonprintable, format_count, quote

_NUMERIC_DATE = r"^[0-9]{1,2}/[0-9]{1,2}/[0-9]{4}$"
_NUMBER_WITH_AFFIX = r"^([^0-9]{0,4}?)[-+]?[0-9][0-9.,]*(?:[dD][-+][0-9]+)?\s?([^0-9]{0,10})$"
_NUMBER_WITH_FLAG = r"[-+]?[0-9][0-9.,]* ?[ (]@?([A-Za-z]{1,3})\)?"
_MAX_DOSE_LEVELS = 12


def check_is_factor(column: TextColumn, best: Evaluation | None) -> None:
    """Raise unless `column` can only be a factor. `best` is the parser that fits most rows."""
    is_number_required = column.role == "number"
    if (
        best
        and best.outcome.parsed_count
        and (is_number_required or _is_mostly_valid(column, best))
    ):
        raise _make_invalid_value_error(column, best)

    def make_error(problem: str, advice: str) -> DataError:
        cell = column.find_cell(column.get_present_values()[0])
        return column.make_error(problem, cell, f". {_get_flag_advice(cell.text) or advice}")

    if column.matches_all(_NUMERIC_DATE):
        advice = "Pass their pattern, as in date_format='%d/%m/%Y' (--date-format '%d/%m/%Y')."
        raise make_error("holds dates that cannot be parsed:", advice + _suggest_factor(column))
    if is_number_required:
        raise make_error("must hold numbers, but", "Correct the cells, or use another column.")
    if column.matches_all(_NUMBER_WITH_AFFIX) and _are_measurements(column):
        advice = f"Leave only the number in each cell.{_suggest_factor(column)}"
        raise make_error("holds numbers with a unit or other text:", advice)


def _is_mostly_valid(column: TextColumn, evaluation: Evaluation) -> bool:
    """Return whether half of the rows, or most of the distinct values, are valid."""
    if evaluation.parser.kind == "booleans":
        return False
    if evaluation.outcome.invalid_count <= evaluation.outcome.parsed_count:
        return True
    try:
        values = column.get_present_values()
    except LimitError:  # It is no factor either, and the invalid value is the better report.
        return True
    return 2 * evaluation.parse(values).count() > len(values)


def _are_measurements(column: TextColumn) -> bool:
    """Tell weights such as '71.3 kg' from a few doses such as '5 mg' and codes such as 'S01'."""
    if column.is_complete and len(column.sample) > 1:
        # Codes such as S01 are common, and this spares them the counting.
        first = re.match(_NUMBER_WITH_AFFIX, column.present_sample[0])
        if first and first[1] not in ("", "'", '="') and not column.has_match("[0-9][.,][0-9]"):
            return False
    values, row_count = column.get_present_values(), int(column.value_counts["count"].sum())
    prefixes, suffixes = (values.str.extract(_NUMBER_WITH_AFFIX, k).unique() for k in (1, 2))
    if len(prefixes) > 1 or len(values) <= min(_MAX_DOSE_LEVELS, row_count // 2):
        return False
    has_one_unit = len(suffixes) == 1 and not prefixes[0]
    return has_one_unit or prefixes[0] in ("'", '="') or column.has_match("[0-9][.,][0-9]")


def _make_invalid_value_error(column: TextColumn, evaluation: Evaluation) -> DataError:
    cell = evaluation.outcome.first_invalid
    assert cell
    kind, other_count = evaluation.parser.kind, evaluation.outcome.invalid_count - 1
    others = (
        f" (and {format_count(other_count, 'more row')} with other text)" if other_count else ""
    )
    hint, value = "", quote(cell.text)
    if kind == "dates" and any(map(str.isdigit, cell.text)):
        hint = "Dates must share one order, which date_format (--date-format) can state. "
    elif is_number_like(cell.text):
        hint = "Numbers must share one unit and one separator, which decimal (--decimal) sets. "
    advice = _get_flag_advice(cell.text) or (
        f"{hint}Correct such cells, or pass missing=[{value}] (--missing "
        f"{cell.text if cell.text.isalnum() and cell.text in value else value}) to treat them as "
        f"missing.{_suggest_factor(column)}"
    )
    return column.make_error(f"holds {kind}, but", cell, f"{others}. {advice}")


def _get_flag_advice(text: str) -> str:
    """The value is valid data, so advice to treat it as missing would discard it."""
    if not (match := re.fullmatch(_NUMBER_WITH_FLAG, text)):
        return ""
    return (
        f"The suffix {quote(match[1])} is a status flag, as in Eurostat's files, or a unit. Remove "
        "the suffixes and keep the numbers, or export the data with flags in a separate column."
    )


def _suggest_factor(column: TextColumn) -> str:
    term = escape_nonprintable(column.name if column.name.isidentifier() else f"`{column.name}`")
    return f" To use the column as a factor, write C({term})." if column.role == "any" else ""
