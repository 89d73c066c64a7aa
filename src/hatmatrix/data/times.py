"""Timestamps and durations as float64 days. A zoned timestamp counts from 1970-01-01 UTC."""

from typing import Any
lazy import datetime
lazy import zoneinfo

import numpy as np
lazy import pyarrow as pa

from hatmatrix.data.metadata import ColumnMetadata
from hatmatrix.errors import DataError, quote

MICROSECONDS_PER_DAY = 86_400_000_000
# The range of `datetime`, less a margin for the offset.
_MIN_DAY, _MAX_DAY = -719_000, 2_932_000


def to_days(times: np.ndarray) -> np.ndarray:
    """Convert datetime64 or timedelta64. An instant gives the same float in every unit."""
    unit = np.datetime_data(times.dtype)[0]
    if times.dtype.kind == "M":
        if unit in ("ns", "ps", "fs", "as"):
            times = times.astype("datetime64[us]")
        times = times - np.datetime64(0, "D")
    elif unit in ("Y", "M"):
        times = times.astype("timedelta64[s]")
    elif unit in ("ps", "fs", "as"):
        times = times.astype("timedelta64[ns]")
    return np.asarray(times / np.timedelta64(1, "D"))


def get_zone_name(zone: Any) -> str:
    """Return the IANA name or the offset of a `tzinfo`, or "UTC" if it has neither."""
    try:
        return str(getattr(zone, "key", None) or pa.timestamp("s", zone).tz)
    except pa.ArrowException, TypeError, ValueError:
        return "UTC"


def load_zone(name: str) -> Any:
    try:
        if name.startswith(("+", "-")):
            return datetime.datetime.strptime(name, "%z").tzinfo
        return datetime.UTC if name == "UTC" else zoneinfo.ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise DataError(
            f"the time zone {quote(name)} is not in this machine's time zone database. Install "
            "tzdata, or convert the column to UTC."
        ) from None


def localize_days(days: np.ndarray, time_zone: str | None) -> np.ndarray:
    """Convert wall-clock times in `time_zone` to UTC. A repeated time is its first occurrence."""
    return _shift_days(days, time_zone, to_utc=True)


def to_wall_clock(days: np.ndarray, time_zone: str | None) -> np.ndarray:
    """Convert instants to wall-clock times in `time_zone`."""
    return _shift_days(days, time_zone, to_utc=False)


def _shift_days(days: np.ndarray, time_zone: str | None, to_utc: bool) -> np.ndarray:
    if time_zone is None or time_zone == "UTC":
        return days
    zone = load_zone(time_zone)
    epoch = datetime.datetime(1970, 1, 1, tzinfo=zone if to_utc else datetime.UTC)

    def get_offsets(times: np.ndarray) -> np.ndarray:
        timestamps = (epoch + datetime.timedelta(time) for time in times.tolist())
        offsets = (timestamp.astimezone(zone).utcoffset() for timestamp in timestamps)
        return np.array([offset.total_seconds() if offset else 0 for offset in offsets]) * 1e6

    # Offsets are looked up per day, and per value only on days with a transition.
    clipped = np.nan_to_num(days).clip(_MIN_DAY, _MAX_DAY)
    midnights, codes = np.unique(np.floor(clipped), return_inverse=True)
    at_start = get_offsets(midnights)
    offsets, in_transition = at_start[codes], (at_start != get_offsets(midnights + 1))[codes]
    offsets[in_transition] = get_offsets(clipped[in_transition])
    microseconds = np.round(days * MICROSECONDS_PER_DAY)
    return (microseconds - offsets if to_utc else microseconds + offsets) / MICROSECONDS_PER_DAY


def parse_timestamp(text: str, metadata: ColumnMetadata) -> float:
    """Return ISO 8601 text as days, in the convention of a column. Raises ValueError."""
    timestamp = datetime.datetime.fromisoformat(text)
    if timestamp.tzinfo is None or metadata.is_format_1:
        timestamp = timestamp.replace(tzinfo=load_zone(metadata.time_zone or "UTC"))
    return (timestamp - datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)) / datetime.timedelta(1)


def format_timestamp(days: float, time_zone: str | None) -> str:
    """Format days as ISO 8601 wall-clock time. A repeated time gets its offset the second time."""
    if not abs(days) < 1e8:
        return str(days)
    timestamp = np.datetime64(round(days * MICROSECONDS_PER_DAY), "us")
    if time_zone and _MIN_DAY < days < _MAX_DAY:
        local = timestamp.item().replace(tzinfo=datetime.UTC).astimezone(load_zone(time_zone))
        if local.fold:
            return str(local.isoformat())
        timestamp = np.datetime64(local.replace(tzinfo=None), "us")
    return str(timestamp).removesuffix(".000000").removesuffix("T00:00:00")
