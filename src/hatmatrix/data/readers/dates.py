"""Parse dates, timestamps and periods, in each order of day and month that they allow."""

import re
from collections.abc import Iterable

import polars as pl

from hatmatrix.errors import OptionError, quote

_MONTHS = [
    "jan january januar janvier janv enero",
    "feb february februar février févr febrero",
    "mar march märz mär mrz mars marzo",
    "apr april avril avr abril",
    "may mai mayo",
    "jun june juni juin junio",
    "jul july juli juillet juil julio",
    "aug august août agosto",
    "sep sept september septembre septiembre",
    "oct october okt oktober octobre octubre",
    "nov november novembre noviembre",
    "dec december dez dezember décembre déc diciembre",
]
_MONTH_NUMBERS = {name: str(i + 1) for i, names in enumerate(_MONTHS) for name in names.split()}
_MONTH = f"(?P<m>{'|'.join(_MONTH_NUMBERS)})"
_DAY = r"(?P<d>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<y>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<oh>\d\d):?(?P<om>\d\d)?)?)?"
)
_ZONE = r"(?i):\d\d(\.\d+)? ?([ap]m)? ?(z|utc|gmt|(utc|gmt)?[-+]\d\d:?(\d\d)?)$"
_ISO_FORMATS = ["%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f"]
_ISO_FORMATS += [f"{naive}%#z" for naive in _ISO_FORMATS[1:]]
_UNAMBIGUOUS_DATES = [
    r"(?P<y>\d{4})[-/.年](?P<m>\d\d?)[-/.月](?P<d>\d\d?)日?",
    r"(?P<d>\d\d?)\. ?(?P<m>\d\d?)\. ?(?P<y>\d{4})",
    r"(?P<d>\d\d)\.(?P<m>\d\d)\.(?P<y>\d\d)",
    rf"{_WEEKDAY}{_DAY}[-/. ]*{_MONTH}[-/., ]*{_YEAR}",
    rf"{_WEEKDAY}{_MONTH}[-/. ]+{_DAY}[-/, ]+{_YEAR}",
    rf"(?P<y>\d{{4}})[-/ ]{_MONTH}[-/ ]{_DAY}",
]
_DATES_BY_ORDER = {
    "%d/%m/%Y": rf"(?P<d>\d\d?)[-/](?P<m>\d\d?)[-/]{_YEAR}",
    "%m/%d/%Y": rf"(?P<m>\d\d?)[-/](?P<d>\d\d?)[-/]{_YEAR}",
    "%Y/%m/%d": r"(?P<y>\d\d)[-/](?P<m>\d\d)[-/](?P<d>\d\d)",
}
_PERIOD_YEAR = r"(?P<y>1[5-9]\d\d|2[01]\d\d)"
_ISO_MONTH = rf"{_PERIOD_YEAR}-(?P<m>\d\d)"
_PERIODS = [
    rf"{_PERIOD_YEAR}(?:[-:/ ]?m|/)(?P<m>\d\d?)",
    rf"{_PERIOD_YEAR}[-:/ ]?(?:q(?P<quarter>[1-4])|[hs](?P<semester>[12])|w(?P<week>\d\d))",
    rf"(?:q(?P<quarter>[1-4])|h(?P<semester>[12]))[-/ ]?{_PERIOD_YEAR}",
    rf"{_MONTH}[-/., ]*{_PERIOD_YEAR}",
    rf"{_PERIOD_YEAR}[-/ ]?{_MONTH}",
    rf"(?P<m>\d\d)/{_PERIOD_YEAR}",
]
_YEAR_CODE = re.compile("[0-9]{4}-[0-9]{2}")
_GROUPS = "y m d quarter semester week hour minute second half sign oh om"
DATE_HINT = (
    r"(?i)\d[-/.年] ?\d+[-/.月]|\d{4}[-/]\d|\d/\d{4}|\d{4}\W?[qmwhs]\d|^[qh]\d\W?\d{4}"
    rf"|(?:^|[\W\d])(?:{'|'.join({name[:3] for name in _MONTH_NUMBERS})})\D*\d|^\d{{4}}\W?\D{{3}}"
)
"""A necessary condition for a date, which is much cheaper than parsing."""


def parse_dates(text: pl.Series, date_format: str | None, periods: bool) -> dict[str, pl.Series]:
    """Return `text` parsed in each order of day, month and year, with null for invalid values.

    If `periods`, a month, quarter, half-year or ISO week is its first day.
    """
    if not date_format and re.fullmatch(r"\d{4}-\d\d-\d\d", str(text.first())):
        dates, lengths = text.str.to_date("%Y-%m-%d", strict=False), text.str.len_bytes()
        if dates.count() == text.count() and lengths.min() == lengths.max():
            return dict.fromkeys(_DATES_BY_ORDER, dates)
    times = pl.repeat(None, len(text), dtype=pl.Datetime("us"), eager=True)
    if date_format:
        times = parse_with_format(text, date_format)
    # Polars' %Y takes any number of digits, and would read 01-02-03 as a day in the year 1.
    iso = text.to_frame("text").select(pl.when(pl.first().str.contains(r"^\d{4}-")).then("text"))
    first = iso.to_series().drop_nulls().first()
    for pattern in (
        sorted(_ISO_FORMATS, key=lambda f: not _is_shaped_like(f, first)) if first else ()
    ):
        if times.count() < iso.to_series().count():
            times = times.fill_null(parse_with_format(iso.to_series(), pattern))
    for pattern in [*_UNAMBIGUOUS_DATES, _ISO_MONTH, *(_PERIODS if periods else ())]:
        times = _fill_matches(times, text, pattern)
    has_zone = text.str.contains(_ZONE).any() or "%z" in (date_format or "")
    if date_format or times.count() == text.count():
        return dict.fromkeys(_DATES_BY_ORDER, _narrow_type(times, has_zone))
    return {
        order: _narrow_type(_fill_matches(times, text, pattern), has_zone)
        for order, pattern in _DATES_BY_ORDER.items()
    }


def are_year_codes(values: Iterable[str]) -> bool:
    """Return whether values like 2010-11 are seasons or codes, rather than months."""
    pairs = [(int(v[:4]), int(v[5:])) for v in filter(_YEAR_CODE.fullmatch, values)]
    return bool(pairs) and (
        all(month == (year + 1) % 100 for year, month in pairs)
        or not all(1 <= month <= 12 and 1500 <= year <= 2199 for year, month in pairs)
    )


def parse_with_format(text: pl.Series, date_format: str) -> pl.Series:
    """Parse with a strftime pattern. Values with an offset become naive times in UTC."""
    pattern = date_format.replace(".%f", "%.f")
    try:
        times = text.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    except pl.exceptions.PolarsError:
        raise OptionError(
            f"date_format (--date-format) {quote(date_format)} is not a complete pattern, "
            "such as '%d/%m/%Y' or '%m/%d/%y %H:%M'."
        ) from None
    times = times.dt.replace_time_zone(None)
    return times.set(times.dt.year() < 100, None)


def suggest_date_format(value: str, order: str) -> str:
    """Return the strftime pattern that parses `value` in the given `order`."""
    date, _, time = value.partition(" ")
    pattern = order.replace("/", "-" if "-" in date else "/")
    if not re.search(r"\d{4}", date):
        pattern = pattern.replace("%Y", "%y")
    clock = ":".join(["%H", "%M", "%S"][: time.count(":") + 1])
    if time.lower().endswith("m"):
        clock = clock.replace("%H", "%I") + " %p"
    return f"{pattern} {clock}" if time else pattern


def _is_shaped_like(iso_format: str, value: object) -> bool:
    has_zone = re.search(_ZONE, str(value)) is not None
    return iso_format[8:9] == str(value)[10:11] and iso_format.endswith("z") == has_zone


def _narrow_type(times: pl.Series, has_zone: bool) -> pl.Series:
    if has_zone:
        return times.dt.replace_time_zone("UTC")
    dates = times.dt.date()
    return dates if (dates.cast(times.dtype) == times).all() else times


def _fill_matches(times: pl.Series, text: pl.Series, date_pattern: str) -> pl.Series:
    """Replace the nulls of `times` where `text` matches `date_pattern` and an optional time."""
    if times.count() == text.count():
        return times
    pattern = rf"(?i)^(?:{date_pattern}){_TIME}$".replace(r"\d", "[0-9]")
    rows = times.is_null().arg_true()
    if not len(rows := rows.filter(text.gather(rows).str.contains(pattern))):
        return times
    groups = text.gather(rows).str.to_lowercase().str.extract_groups(pattern).struct.unnest()
    absent = {name: pl.lit(None, pl.String) for name in _GROUPS.split() if name not in groups}
    return times.clone().scatter(
        rows, groups.with_columns(**absent).select(_make_time()).to_series()
    )


def _make_time() -> pl.Expr:
    """Build a timestamp from the named groups of a match."""
    year, quarter, semester, hour, minute, offset_hours, offset_minutes = (
        pl.col(name).cast(pl.Int64)
        for name in ("y", "quarter", "semester", "hour", "minute", "oh", "om")
    )
    year += pl.when(year >= 100).then(0).when(year < 69).then(2000).otherwise(1900)
    month = pl.coalesce(
        pl.col("m").replace(_MONTH_NUMBERS).cast(pl.Int64), 3 * quarter - 2, 6 * semester - 5
    )
    date = pl.coalesce(
        pl.format("{}-{}-{}", year, month, pl.col("d").fill_null("1")).str.to_datetime(
            "%Y-%m-%d", strict=False
        ),
        pl.format("{}-{}-1", year, "week").str.to_date("%G-%V-%u", strict=False),
    )
    hour, minute = hour.fill_null(0), minute.fill_null(0)
    second = pl.col("second").cast(pl.Float64).fill_null(0)
    offset = 60 * offset_hours.fill_null(0) + offset_minutes.fill_null(0)
    time = pl.duration(
        hours=(hour % 12 + 12 * (pl.col("half") == "pm").cast(pl.Int64)).fill_null(hour),
        minutes=minute - pl.when(pl.col("sign") == "-").then(-offset).otherwise(offset),
        microseconds=(second * 1e6).round().cast(pl.Int64),
    )
    return pl.when((hour <= 24) & (minute < 60) & (second < 61)).then(date + time)
