"""Read Stata, SPSS and SAS files, with the optional pyreadstat."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from hatmatrix.data.categorical import Level, to_level
from hatmatrix.data.columns import Column
from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.data.readers.display_formats import convert_sas, convert_spss, convert_stata
from hatmatrix.data.readers.options import File, Role
from hatmatrix.data.readers.reader import Reader
from hatmatrix.errors import DataError, escape_nonprintable, quote

# The pyreadstat function and the converter of display formats, by file suffix.
_FORMATS = {
    "dta": ("read_dta", convert_stata),
    "sav": ("read_sav", convert_spss),
    "zsav": ("read_sav", convert_spss),
    "por": ("read_por", convert_spss),
    "sas7bdat": ("read_sas7bdat", convert_sas),
    "xpt": ("read_xport", convert_sas),
}
_STORAGE_TYPES = {"string": pl.String, "float": pl.Float32, "double": pl.Float64}


class Statistical(Reader):
    """The variables of a file. One whose values all have distinct labels is a factor."""

    has_stored_types = True

    def __init__(self, content: ByteSource, suffix: str, file: File) -> None:
        super().__init__()
        try:
            import pyreadstat
        except ImportError:
            raise DataError(
                f"{content.name} is a Stata, SPSS or SAS file, which needs an extra: "
                'pip install "hatmatrix[stats-files]".'
            ) from None
        function_name, self._convert_format = _FORMATS[suffix]
        self._content, self._read_file = content, getattr(pyreadstat, function_name)
        self._options = {"encoding": file.encoding} if file.encoding and suffix != "por" else {}
        self._missing = file.missing_texts
        self._metadata = self._call_reader(metadataonly=True)[1]
        self.names = self._metadata.column_names

    def read(self, roles: Mapping[int, Role]) -> list[pl.Series]:
        values = self._call_reader(usecols=[self.names[index] for index in roles])[0]
        return [self._convert(k, values[self.names[k]], role) for k, role in roles.items()]

    def add_metadata(self, index: int, column: Column) -> Column:
        labels = {**self._get_value_labels(index), **column.metadata.value_labels}
        return column.with_metadata(value_labels=labels)

    def _call_reader(self, **options: Any) -> Any:
        # pyreadstat's own date conversion knows only a few display formats.
        options |= {"output_format": "dict", "disable_datetime_conversion": True}
        with self._content.open_stream() as stream:
            return self._read_file(stream, **self._options, **options)

    def _get_value_labels(self, index: int) -> dict[Level, str]:
        name = self.names[index]
        is_text = self._metadata.readstat_variable_types[name] == "string"
        labels = self._metadata.variable_value_labels.get(name, {})
        # Stata's missing values .a to .z may have labels too, under text keys.
        return {to_level(k): label for k, label in labels.items() if isinstance(k, str) == is_text}

    def _convert(self, index: int, values: Any, role: Role) -> pl.Series:
        name = self.names[index]
        dtype = _STORAGE_TYPES.get(self._metadata.readstat_variable_types[name], pl.Int64)
        codes = pl.Series(values, dtype=dtype, strict=False)
        if codes.dtype != pl.String:
            display_format = self._metadata.original_variable_types.get(name) or ""
            codes = codes.fill_nan(None) if codes.dtype.is_float() else codes
            if (times := self._convert_format(codes, display_format)) is not None:
                return times.alias(name)
        if labels := self._get_value_labels(index):
            codes = self._apply_labels(index, codes, labels, role)
        return codes.alias(name)

    def _apply_labels(
        self, index: int, codes: pl.Series, labels: Mapping[Level, str], role: Role
    ) -> pl.Series:
        distinct = codes.drop_nulls().unique().sort()
        levels = list(map(to_level, distinct.to_numpy()))
        tokens = [
            {str(level), labels.get(level, "").strip()} & {*self._missing} - {""}
            for level in levels
        ]
        if any(tokens):
            self.missing_tokens.setdefault(index, set()).update(*tokens)
            distinct = distinct.filter(pl.Series([not token for token in tokens]))
            levels = [level for level, token in zip(levels, tokens, strict=True) if not token]
            codes = codes.set(~codes.is_in(distinct.implode()).fill_null(True), None)
        texts = [labels.get(level, str(level)) for level in levels]
        labelled = [level for level in levels if level in labels]
        if role == "text":
            return codes.replace_strict(distinct, texts, default=None, return_dtype=pl.String)
        if role != "number" and len(labelled) == len(set(texts)) == len(levels):
            return codes.replace_strict(distinct, texts, default=None, return_dtype=pl.Enum(texts))
        if labelled:
            reason = (
                "it is used as a number" if role == "number" else "only some have distinct labels"
            )
            examples = [
                f"{escape_nonprintable(str(code))} is {quote(labels[code])}"
                for code in labelled[:4]
            ]
            self.notes.append(
                f"{quote(self.names[index])} is read as its codes, since {reason} "
                f"({', '.join(examples)}). Pass missing (--missing) with the codes or labels that "
                "stand for missing values."
            )
        return codes
