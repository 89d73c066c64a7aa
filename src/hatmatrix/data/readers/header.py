"""Find the header among the first rows, using the column names that the formula requires."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hatmatrix.data.readers.tokens import is_number_like

type Row = list[str]

_INVISIBLE = re.compile("[\x00\u200b\ufeff]")
_ROW_NAMES = re.compile(r"Unnamed: \d+|__index_level_\d+__|rownames")


class Header(NamedTuple):
    row_index: int
    cells: Row
    match_count: int  # Of the required names.
    is_commented: bool


def normalize_name(name: str) -> str:
    """Return `name` with its case, whitespace and Unicode form normalized."""
    if name.isascii() and name.isidentifier():
        return name.lower()
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", name)).casefold().split())


def count_nonblank(row: Row) -> int:
    return len(row) - [*map(str.strip, row)].count("")


def find_header(rows: Sequence[Row], required: Sequence[str]) -> Header | None:
    """Return the first row with the most `required` names, preferring complete, textual rows."""
    names = {normalize_name(name) for name in required}
    width = max(map(count_nonblank, rows[-20:]), default=0)
    best, best_score = None, (-1, False, False, 0)
    for index, row in enumerate(rows):
        if not (cell_count := count_nonblank(row)):
            continue
        is_commented = row[0].startswith("#") and normalize_name(row[0]) not in names
        cells = [row[0].lstrip("# "), *row[1:]] if is_commented and row[0] != "#" else row
        match_count = len(names & {normalize_name(cell) for cell in cells})
        is_textual = not any(map(is_number_like, cells))
        # A data row may contain a required name by chance, as a factor level.
        if not is_textual and match_count < min(len(names), 2) and best is not None:
            match_count = 0
        # The header of a column of row names is blank.
        score = (match_count, not is_commented, is_textual, min(cell_count + (not row[0]), width))
        if score > best_score:
            best, best_score = Header(index, cells, match_count, is_commented), score
        elif not is_textual and best_score[:2] == (len(names), True) and cell_count >= width:
            break
    return best


def index_columns(header: Sequence[str], required: Sequence[str]) -> dict[str, list[int]]:
    """Map each name, spelled as in `required`, to its indices. Skip unnamed and index columns."""
    required_names = set(required)
    names = [
        cell if cell in required_names else _INVISIBLE.sub("", cell).strip() for cell in header
    ]
    if unmatched := {normalize_name(n): n for n in sorted(required_names.difference(names))}:
        counts = Counter(normalize_name(name) for name in set(names))
        unmatched = {key: name for key, name in unmatched.items() if counts[key] == 1}
        names = [n if n in required_names else unmatched.get(normalize_name(n), n) for n in names]
    indices = defaultdict(list)
    for index, name in enumerate(names):
        if name in required_names or (name and not _ROW_NAMES.fullmatch(name)):
            indices[name].append(index)
    return dict(indices)
