"""What a column's source declares beyond its logical type."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hatmatrix.data.categorical import Level


class ColumnMetadata(NamedTuple):
    """The properties of a column that its values do not show.

    Attributes
    ----------
    levels : sequence
        The declared order of the levels.
    float_type : {"float16", "float32", None}
        The storage type, if it is narrower than float64.
    time_zone : str or None
        An IANA name or an offset such as "+05:30". If set, the values are instants in UTC.
    value_labels : mapping
        The label of each code, from a Stata or SPSS file.
    is_format_1 : bool
        Whether the column belongs to a format 1 model, which was fitted on wall-clock times and
        compared constants in float64.
    """

    levels: Sequence[Level] = ()
    float_type: str | None = None
    time_zone: str | None = None
    value_labels: Mapping[Level, str] = {}
    is_format_1: bool = False


NO_METADATA = ColumnMetadata()
