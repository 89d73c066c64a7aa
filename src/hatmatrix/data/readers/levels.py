"""Text as factor levels: which values are missing, and which are spellings of one level."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from unicodedata import normalize

import polars as pl

from hatmatrix.data.readers.partitions import FilePartition, RawColumn
from hatmatrix.data.readers.text_column import TextColumn
from hatmatrix.data.readers.tokens import MISSING_TEXT
from hatmatrix.errors import quote, quote_list

_MAX_NA_CONTEXT = 1000


def infer_levels(column: TextColumn, known: Sequence[str] | None) -> dict[str, str | None]:
    """Return the level, or None if missing, of each value that is not its own level.

    `known` gives the levels of a fit, since a few new rows cannot show the usual spelling.
    """
    column.check_distinct_count(len(column.sample))
    values = column.sample if column.is_complete else _list_candidates(column, known)
    missing = {*MISSING_TEXT, "NA"}.intersection(values).difference(known or ())
    if "NA" in missing and known is None and (column.role == "text" or _keeps_na(column, values)):
        missing.remove("NA")
    column.missing_tokens |= missing
    levels = {value: normalize("NFC", value) for value in values if value not in missing}
    if known is not None:
        levels = _match_known_levels(levels, known)
    elif column.role != "text" and (merged := _merge_spellings(column, levels)):
        levels = {value: merged.get(level, level) for value, level in levels.items()}
    return dict.fromkeys(missing) | {v: level for v, level in levels.items() if v != level}


def convert_levels(
    replacements: Mapping[str, str | None], column: RawColumn, partition: FilePartition
) -> pl.Series:
    levels = column.values.replace(replacements) if replacements else column.values
    if column.codes is not None:  # Codes spare each pass from hashing the text.
        levels = levels.cast(pl.Enum(levels.drop_nulls().unique(maintain_order=True)))
    return column.expand(levels)


def _list_candidates(column: TextColumn, known: Sequence[str] | None) -> list[str]:
    """Return the distinct values that may need a replacement, since there may be millions."""
    text = pl.col("text")
    is_candidate = (pl.int_range(pl.len()) < _MAX_NA_CONTEXT) | text.is_in([*MISSING_TEXT, "NA"])
    if known is None:
        key = text.str.replace_all(r"\s+", "").str.to_lowercase()
        is_candidate |= key.is_duplicated() | (text.str.len_bytes() > text.str.len_chars())
    else:
        is_candidate |= ~text.is_in(list(known))
    return column.value_counts.filter(is_candidate)["text"].to_list()


def _keeps_na(column: TextColumn, values: Sequence[str]) -> bool:
    """Return whether NA is among codes such as ZA or EMEA, for Namibia or North America."""
    others = set(values[:_MAX_NA_CONTEXT]) - MISSING_TEXT - {"NA"}
    code_count = sum(re.fullmatch("[A-Z]{2}", value) is not None for value in others)
    is_code = 2 * code_count > len(others) or not others.isdisjoint({"EMEA", "APAC", "LATAM"})
    if not is_code or all(scan.has_unquoted_na for scan in column.scans.values()):
        return False
    column.notes.append(
        f"'NA' in {quote(column.name)} is kept as a level, since the other levels are similar "
        "codes. Pass missing=['NA'] (--missing NA) if it means missing."
    )
    return True


def _group_similar(levels: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for level in dict.fromkeys(levels):
        groups[_get_similarity_key(level)].append(level)
    return groups


def _get_similarity_key(level: str) -> str:
    return "".join(normalize("NFC", level).split()).lower()


def _match_known_levels(levels: dict[str, str], known: Sequence[str]) -> dict[str, str]:
    unknown = levels.keys() - known
    groups, result = _group_similar(known if unknown else ()), {}
    for value in unknown:
        similar = groups.get(_get_similarity_key(value), [])
        matches = [k for k in similar if _are_one_level([levels[value], normalize("NFC", k)])]
        result[value] = matches[0] if len(matches) == 1 else levels[value]
    return result


def _merge_spellings(column: TextColumn, levels: dict[str, str]) -> dict[str, str]:
    """Map levels that differ only in whitespace, or are words in another case, to the mode."""
    groups = [group for group in _group_similar(levels.values()).values() if len(group) > 1]
    if not groups:
        return {}
    counts: dict[str, int] = defaultdict(int)
    frame = column.value_counts.filter(pl.col("text").is_in(list(levels)))
    for value, count in frame.select("text", "count").iter_rows():
        counts[levels[value]] += count
    merged, distinct = {}, []
    for group in groups:
        mode, *others = sorted(group, key=lambda level: -counts[level])
        if _are_one_level(group):
            merged.update(dict.fromkeys(others, mode))
        else:
            distinct += group
    if merged:
        pairs = [f"{quote(other)} as {quote(mode)}" for other, mode in list(merged.items())[:4]]
        suffix = f", and {len(merged) - 4:,} more" if len(merged) > 4 else ""
        column.notes.append(f"In {quote(column.name)}, read {', '.join(pairs)}{suffix}.")
    if distinct:
        column.notes.append(
            f"In {quote(column.name)}, levels that differ only in case or spacing are kept apart, "
            f"as they may be codes: {quote_list(distinct)}."
        )
    return merged


def _are_one_level(spellings: list[str]) -> bool:
    """Return whether `spellings` are typing variants, not codes such as genotypes Aa and AA."""
    collapsed = {" ".join(spelling.split()) for spelling in spellings}
    lower = min(collapsed).lower()
    is_word = lower == "no" or (len(set(lower)) > 2 and not any(map(str.isdigit, lower)))
    cases = {lower, lower.upper(), lower.title(), lower.capitalize()}
    return len(collapsed) == 1 or (is_word and collapsed <= cases)
