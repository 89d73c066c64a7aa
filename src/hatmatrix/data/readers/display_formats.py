"""Stata, SPSS and SAS store a time as a number; only its display format gives the unit and epoch.

Each converter returns a Datetime or Duration series, or None for a plain number.
"""

import re

import numpy as np
import polars as pl

_STATA_SAS_EPOCH, _SPSS_EPOCH = "1960-01-01", "1582-10-14"
_DAY_SECONDS = 86_400
_MONTHS_PER_PERIOD = {"m": 1, "q": 3, "h": 6}
# The months that followed a leap second. Stata's %tC counts these seconds, and %tc does not.
_LEAP_SECOND_MONTHS = (
    "1972-07 1973-01 1974-01 1975-01 1976-01 1977-01 1978-01 1979-01 1980-01 1981-07 1982-07 "
    "1983-07 1985-07 1988-01 1990-01 1991-01 1992-07 1993-07 1994-07 1996-01 1997-07 1999-01 "
    "2006-01 2009-01 2012-07 2015-07 2017-01"
)
_SPSS_DATE = r"[AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR"
_SAS_DATETIME = (
    r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC|WEEKV)|(E|B|IS|ND)8601(D[NTXZ]|LX)"
    r"|NLDATM\w*|[A-Z]{3}DFDT"
)
_SAS_DURATION = r"TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(E|B|IS|ND)8601(T[MXZ]|LZ)|NLTIM(E|AP)"
_SAS_DATE = (
    r"DATE|DAY|DOWNAME|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|JUL(DAY|IAN)|MON(NAME|TH|YY)"
    r"|PDJUL[GI]|QTRR?|WEEK(DATE|DATX|DAY|[UVW])|WORDDAT[EX]|YEAR|YYMON|YYQZ|YYWEEK[UVW]"
    r"|(E|B|IS|ND)8601DA|NLDATE\w*|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)|H(EB)?DATE|MINGUO|NENGO"
)


def convert_stata(numbers: pl.Series, display_format: str) -> pl.Series | None:
    """%ty (a year), %tb (business days) and %tg (generic periods) remain numbers."""
    match = re.match(r"%-?(?:t([cCdwmqh])|d)(.*)", display_format)
    if match is None:
        return None
    unit, details, values = match[1] or "d", match[2], _to_floats(numbers)
    if unit == "d":
        return _add_seconds(_STATA_SAS_EPOCH, values * _DAY_SECONDS)
    if unit in "cC":
        seconds = values / 1000
        if unit == "C":
            leaps = _count_seconds(np.array(_LEAP_SECOND_MONTHS.split(), "datetime64[M]"))
            seconds -= np.searchsorted(leaps + np.arange(len(leaps)), seconds, "right")
        # A time of day is stored as a time on the epoch's date.
        shows_date = not details or re.search(r"[CcYyNnDdJjWwq]|[Mm]on", details)
        is_duration = not shows_date and not (np.abs(seconds) >= 366 * _DAY_SECONDS).any()
        return _add_seconds(None if is_duration else _STATA_SAS_EPOCH, seconds)
    # Each year has 52 weeks, of which the first starts on 1 January.
    years, weeks = np.divmod(np.floor(values), 52)
    months = 12 * years if unit == "w" else np.floor(values) * _MONTHS_PER_PERIOD[unit]
    seconds = _count_seconds(np.datetime64(_STATA_SAS_EPOCH, "M") + months.astype("timedelta64[M]"))
    return _add_seconds(_STATA_SAS_EPOCH, seconds + (unit == "w") * weeks * 7 * _DAY_SECONDS)


def convert_spss(numbers: pl.Series, display_format: str) -> pl.Series | None:
    """WKDAY and MONTH hold 1 to 7 and 1 to 12, and remain numbers."""
    name = _strip_width(display_format)
    if re.fullmatch(_SPSS_DATE, name):
        return _add_seconds(_SPSS_EPOCH, _to_floats(numbers))
    return _add_seconds(None, _to_floats(numbers)) if re.fullmatch("[DM]?TIME", name) else None


def convert_sas(numbers: pl.Series, display_format: str) -> pl.Series | None:
    name = _strip_width(display_format)
    if re.fullmatch(_SAS_DATETIME, name):
        return _add_seconds(_STATA_SAS_EPOCH, _to_floats(numbers))
    if re.fullmatch(_SAS_DATE, name):
        return _add_seconds(_STATA_SAS_EPOCH, _to_floats(numbers) * _DAY_SECONDS)
    return _add_seconds(None, _to_floats(numbers)) if re.fullmatch(_SAS_DURATION, name) else None


def _strip_width(display_format: str) -> str:
    return display_format.upper().rstrip("0123456789.")


def _to_floats(numbers: pl.Series) -> np.ndarray:
    return numbers.cast(pl.Float64).to_numpy()


def _count_seconds(months: np.ndarray) -> np.ndarray:
    return np.asarray((months - np.datetime64(_STATA_SAS_EPOCH)) / np.timedelta64(1, "s"))


def _add_seconds(epoch: str | None, seconds: np.ndarray) -> pl.Series:
    """Return timestamps `seconds` after `epoch` or, if it is None, durations."""
    # Whole seconds are converted apart: microseconds since 1582 exceed 2**53.
    fractions, integers = np.modf(seconds)
    durations = integers.astype("timedelta64[s]") + np.round(fractions * 1e6).astype(
        "timedelta64[us]"
    )
    return pl.Series(durations if epoch is None else np.datetime64(epoch, "us") + durations)
