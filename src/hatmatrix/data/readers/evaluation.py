"""Apply a parser to every partition of a text column, and choose each file's variant."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import combinations, groupby

import polars as pl

from hatmatrix.data.readers.partitions import FilePartition, RawColumn, mask_missing
from hatmatrix.data.readers.text_column import Cell, TextColumn
from hatmatrix.data.readers.tokens import MISSING_VALUE_PATTERN
from hatmatrix.data.readers.value_parsers import ValueParser


@dataclass
class Outcome:
    """The result of one variant of a parser on some rows."""

    parsed_count: int = 0
    invalid_count: int = 0
    first_invalid: Cell | None = None
    dtypes: set[pl.DataType] = field(default_factory=set)
    missing_tokens: set[str] = field(default_factory=set)
    conflicts: dict[str, Cell] = field(default_factory=dict)  # The first with each other variant.

    def merge(self, later: Outcome) -> Outcome:
        return Outcome(
            self.parsed_count + later.parsed_count,
            self.invalid_count + later.invalid_count,
            self.first_invalid or later.first_invalid,
            self.dtypes | later.dtypes,
            self.missing_tokens | later.missing_tokens,
            later.conflicts | self.conflicts,
        )


@dataclass
class Evaluation:
    """The result of a parser on a whole column."""

    outcome: Outcome
    choices: dict[int, tuple[ValueParser, str]]  # The parser and variant for each partition index.
    ambiguity: tuple[Cell, list[str]] | None  # A value, and two variants that both fit its file.

    @property
    def parser(self) -> ValueParser:
        return next(iter(self.choices.values()))[0]

    def parse(self, text: pl.Series) -> pl.Series:
        parser, variant = next(iter(self.choices.values()))
        return parser.parse_variant(text, variant)


def evaluate_parser(
    column: TextColumn, make_parser: Callable[[FilePartition], ValueParser]
) -> Evaluation:
    """Give each file the variant that parses most of its rows; on a tie, that of other files."""
    parsers = {index: make_parser(partition) for index, partition in column.partitions.items()}
    results = column.map(lambda p: partial(_evaluate_partition, column.name, parsers[p.index]))
    files = []
    pairs = zip(column.partitions.values(), results, strict=True)
    for _, group in groupby(pairs, lambda pair: pair[0].file_index):
        partitions, parts = zip(*group, strict=True)
        outcomes = {key: reduce(Outcome.merge, (part[key] for part in parts)) for key in parts[0]}
        max_count = max(outcome.parsed_count for outcome in outcomes.values())
        files.append(
            (partitions, {k: v for k, v in outcomes.items() if v.parsed_count == max_count})
        )
    decided = Counter(next(iter(best)) for _, best in files if len(best) == 1 < len(parts[0]))

    evaluation = Evaluation(Outcome(), {}, None)
    for partitions, best in files:
        variant, *alternatives = best
        conflicts = [
            (best[variant].conflicts[k], k) for k in alternatives if k in best[variant].conflicts
        ]
        if conflicts and len(decided) == 1 and decided.keys() <= best.keys():
            (variant,) = decided
        elif conflicts and not evaluation.ambiguity:
            evaluation.ambiguity = conflicts[0][0], [variant, conflicts[0][1]]
        evaluation.outcome = evaluation.outcome.merge(best[variant])
        evaluation.choices |= {p.index: (parsers[p.index], variant) for p in partitions}
    return evaluation


def convert_column(
    name: str, parser: ValueParser, variant: str, column: RawColumn, partition: FilePartition
) -> pl.Series:
    values = partition.get_cached(name, parser, variant)
    values = parser.parse_variant(column.values, variant) if values is None else values
    return column.expand(mask_missing(values, partition.file.options.missing_texts, set()))


def _evaluate_partition(
    name: str, parser: ValueParser, column: RawColumn, partition: FilePartition
) -> dict[str, Outcome]:
    text, variants = column.values, parser.parse(column.values)

    def find_rows(mask: pl.Series) -> pl.Series:
        return column.expand(mask)[partition.rows].arg_true()

    def get_cell(row: int) -> Cell:
        return Cell(partition.index, row, column.expand(text)[partition.rows][row])

    outcomes: dict[str, Outcome] = {}
    is_cached, by_identity = False, dict[int, Outcome]()
    for variant, values in variants.items():
        if id(values) in by_identity:  # Variants that cannot differ share their values.
            outcomes[variant] = by_identity[id(values)]
            continue
        parsed_count = column.expand(values)[partition.rows].count()
        outcome = Outcome(parsed_count, dtypes={values.dtype} if parsed_count else set())
        outcomes[variant] = by_identity[id(values)] = outcome
        if values.null_count() > text.null_count():
            unparsed = pl.select(pl.when(values.is_null()).then(text)).to_series()
            is_missing = unparsed.str.contains(MISSING_VALUE_PATTERN)
            outcome.missing_tokens = set(unparsed.filter(is_missing).unique())
            if len(rows := find_rows(~is_missing)):
                outcome.invalid_count, outcome.first_invalid = len(rows), get_cell(rows[0])
        mask_missing(values, partition.file.options.missing_texts, outcome.missing_tokens)
        if not outcome.invalid_count and not is_cached:
            partition.set_cached(values, name, parser, variant)
            is_cached = True
    for (first, a), (second, b) in combinations(variants.items(), 2):
        if a is not b and a.count() and b.count():
            b = b if a.dtype == b.dtype else b.cast(a.dtype)
            if len(rows := find_rows(parser.find_conflicts(text, a, b))):
                outcomes[first].conflicts[second] = get_cell(rows[0])
    return outcomes
