"""Give a text column the one type that fits every value in every partition.

Each step is a map-reduce over the partitions, so the result does not depend on their bounds.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import polars as pl

from hatmatrix.data.readers.dates import DATE_HINT, are_year_codes
from hatmatrix.data.readers.evaluation import Evaluation, convert_column, evaluate_parser
from hatmatrix.data.readers.levels import convert_levels, infer_levels
from hatmatrix.data.readers.numbers import NUMBER_WITH_UNIT, find_unit
from hatmatrix.data.readers.partitions import FilePartition, RawColumn
from hatmatrix.data.readers.text_column import TextColumn
from hatmatrix.data.readers.tokens import LONG_INTEGER, UNIT_PATTERN, find_decimal_separators
from hatmatrix.data.readers.type_errors import check_is_factor
from hatmatrix.data.readers.value_parsers import (
    BooleanParser,
    DateParser,
    IntegerParser,
    NumberParser,
    has_boolean_tokens,
)
from hatmatrix.errors import quote

_NUMBER_HINT = rf"^\W*(?:{UNIT_PATTERN})?\W*\d|^[-+]?(?i:inf(inity)?)$"
_FULL_YEAR = re.compile("[0-9]{4}")
_SAMPLE_SIZE = 200

type Converter = Callable[[RawColumn, FilePartition], pl.Series]


class InferredType(NamedTuple):
    dtypes: set[pl.DataType]  # They differ only in precision; none if all values are missing.
    converters: dict[int, Converter]  # By partition index.


def infer_type(column: TextColumn, known_levels: Sequence[str] | None) -> InferredType:
    """Return the type of `column`, or raise an error that locates a value that does not fit it."""
    best = None
    for evaluation in _evaluate_candidates(column) if column.role != "text" else ():
        outcome = evaluation.outcome
        if not outcome.invalid_count:
            if _are_codes(column, evaluation):
                break
            return _finalize_type(column, evaluation)
        if best is None or outcome.parsed_count > best.outcome.parsed_count:
            best = evaluation
    else:
        if column.role in ("number", "any"):
            check_is_factor(column, best)
    converter = partial(convert_levels, infer_levels(column, known_levels))
    return InferredType({pl.String()}, dict.fromkeys(column.partitions, converter))


def _evaluate_candidates(column: TextColumn) -> Iterator[Evaluation]:
    """Yield the results of the parsers that a cheap test does not exclude, likeliest first."""
    sample = column.present_sample[:_SAMPLE_SIZE]
    has_format = any(p.file.options.date_format for p in column.partitions.values())
    # An invalid value among labels is no error, so one is enough to exclude a parser.
    is_possible = column.matches_all if column.role == "label" else column.has_match
    kinds = ["numbers", "booleans", "dates"]
    if sample and (has_format or re.search(DATE_HINT, sample[0])):  # A format may claim digits.
        kinds.insert(0, kinds.pop())
    for kind in kinds:
        if kind == "numbers" and (not sample or is_possible(_NUMBER_HINT)):
            evaluation = _evaluate_numbers(column, sample)
        elif kind == "booleans" and has_boolean_tokens(column.sample, column.role == "number"):
            evaluation = evaluate_parser(column, lambda _: BooleanParser())
        elif kind == "dates" and is_possible(r"\d" if has_format else DATE_HINT):
            if are_year_codes(column.sample):
                continue
            # As labels, periods keep their names: C(quarter) has the level 2000Q1.
            evaluation = evaluate_parser(
                column, lambda p: DateParser(p.file.options.date_format, column.role != "label")
            )
        else:
            continue
        yield evaluation
        if (
            not column.is_complete
            and evaluation.outcome.parsed_count > evaluation.outcome.invalid_count
        ):
            return  # No other parser can fit so many distinct values too.


def _evaluate_numbers(column: TextColumn, sample: list[str]) -> Evaluation:
    def evaluate(decimals: str, unit: str) -> Evaluation:
        return evaluate_parser(
            column,
            lambda p: NumberParser(
                p.file.options.decimal or decimals, unit, column.scans[p.index].is_point_ambiguous
            ),
        )

    if column.role == "label" or any(map(LONG_INTEGER.fullmatch, column.sample)):
        evaluation = evaluate_parser(column, lambda _: IntegerParser())
        if not evaluation.outcome.invalid_count:
            return evaluation
    # The sample usually shows the format. Only if that fails does the whole column decide.
    separators, unit = "".join(find_decimal_separators(sample)), find_unit(sample)
    is_one_file = len({p.file_index for p in column.partitions.values()}) == 1
    decimals = separators if separators == "." or (separators == "," and is_one_file) else ".,"
    evaluation = evaluate(decimals, unit)
    if not evaluation.outcome.invalid_count:
        return evaluation
    column_unit = unit or next(filter(None, column.map(lambda _: _find_first_unit)), "")
    return evaluation if (decimals, unit) == (".,", column_unit) else evaluate(".,", column_unit)


def _find_first_unit(column: RawColumn, partition: FilePartition) -> str:
    return find_unit(column.values.filter(column.values.str.contains(NUMBER_WITH_UNIT)).head(1))


def _are_codes(column: TextColumn, evaluation: Evaluation) -> bool:
    """Return whether parsing labels as numbers or dates would lose or guess something."""
    if column.role == "label" and evaluation.ambiguity:
        return True
    parser = evaluation.parser
    if column.role == "number" or parser.kind != "numbers" or not evaluation.outcome.parsed_count:
        return False
    if all(scan.is_declared for scan in column.scans.values()) and column.matches_all("^[0-9]+$"):
        column.notes.append(f"{quote(column.name)} is stored as text, so its digits are levels.")
        return True
    if column.role == "any" or isinstance(parser, IntegerParser):
        return False
    # 01 and 1 are two codes, as are 1.1 and 1.10, but 1 and 1.0 are one.
    text = column.get_present_values()
    numbers = evaluation.parse(text)
    is_inexact = (text.str.contains(r"^[-+]?[0-9]+(\.0*)?$") & (numbers.abs() >= 2.0**53)).any()
    return is_inexact or text.str.replace(r"\.0*$", "").n_unique() > numbers.n_unique()


def _finalize_type(column: TextColumn, evaluation: Evaluation) -> InferredType:
    parser, name = evaluation.parser, quote(column.name)
    if evaluation.ambiguity:
        cell, variants = evaluation.ambiguity
        values = {key: parser.parse_variant(pl.Series([cell.text]), key)[0] for key in variants}
        subject, advice = parser.describe_conflict(cell.text, values)
        raise column.make_error(f"has an ambiguous {subject}:", cell, f", which could be {advice}")
    if isinstance(parser, NumberParser) and parser.unit == "%":
        column.notes.append(f"{name} is in percent: 5% is read as 5.")
    if parser.kind == "dates" and not all(map(_FULL_YEAR.search, column.present_sample)):
        column.notes.append(f"Two-digit years in {name} are read as 1969 to 2068.")
    column.missing_tokens |= evaluation.outcome.missing_tokens
    converters: dict[int, Converter] = {
        index: partial(convert_column, column.name, *choice)
        for index, choice in evaluation.choices.items()
    }
    return InferredType(evaluation.outcome.dtypes, converters)
