"""Stream the rows of files with their predictions appended."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from hatmatrix.data.file_source import FileSource
from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.partitioned import ThreadExecutor
from hatmatrix.data.readers import File, Role, verbatim
from hatmatrix.data.readers.listing import list_files
from hatmatrix.data.source import Source
from hatmatrix.data.transformed import AppendedColumns, TransformedSource
from hatmatrix.engine.progress import Progress
from hatmatrix.errors import quote
from hatmatrix.prediction.coercion import get_input_levels, get_input_roles, list_required_columns
from hatmatrix.prediction.predict import PredictionOptions, derive_columns, predict
from hatmatrix.prediction.predictor import Predictor


class FilePredictions:
    """Parses the model's columns on construction, so that a parse error precedes any output."""

    def __init__(
        self, predictor: Predictor, files: Sequence[File], options: PredictionOptions
    ) -> None:
        self._predictor, self._options = predictor, options
        design, weights = predictor.operator.design, predictor.weights
        roles: dict[str, Role] = {**get_input_roles(design)}
        needs_weights = options.interval or options.quantiles or options.original_units
        weight_columns = [weights] if weights is not None and needs_weights else []
        infos, notes = list_files(files, [*list_required_columns(design), *weight_columns])
        source = self._source = FileSource(
            infos, ThreadExecutor(), get_input_levels(design), notes, False
        )
        roles |= {name: "number" for name in weight_columns if name in source.names}
        # A lag may be in any batch, so all are found first.
        self._shifts = derive_columns(predictor, source, options)
        source.require_columns(
            {n: role for n, role in roles.items() if n not in self._shifts.columns}
        )
        self._name_outputs(options.column_names)

    def _name_outputs(self, added: Sequence[str]) -> None:
        source = self._source
        self.notes = list(source.notes)
        self.flag_counts = Counter[str]()

        self._output_names = {
            name: name for name in verbatim.list_verbatim_names(source.partitions)
        }
        for name in (*added, "flag"):
            if name in self._output_names:
                while self._output_names[name] in self._output_names:
                    self._output_names[name] += " (input)"
                self.notes.append(
                    f"The input's {quote(name)} is now {quote(self._output_names[name])}."
                )

    def _predict_batch(self, inputs: pl.DataFrame, start: int) -> Any:
        batch: Source = InMemorySource.from_batch(inputs, self._source, start)
        if (shifts := self._shifts).columns:
            batch = TransformedSource(batch, AppendedColumns(shifts.columns, shifts.values, start))
        return predict(self._predictor, batch, self._options)

    def iter_batches(self, is_typed: bool, hide_progress: bool) -> Iterator[pl.DataFrame]:
        """Yield at least one frame. If `is_typed`, all share a schema with numeric dtypes."""
        source = self._source
        file_info, numeric_columns = source.files[0], {}
        for name, column_schema in source.schemas.items():
            if column_schema.role == "number" and column_schema.dtype.is_numeric():
                numeric_columns[
                    verbatim.deduplicate_names(file_info.header)[file_info.get_index(name)]
                ] = name
        # The model parses a --missing code as null, but the output keeps the raw value.
        has_missing_codes = any(file_info.options.missing for file_info in source.files)
        schema = (
            verbatim.infer_lossless_schema(
                source.partitions, () if has_missing_codes else numeric_columns
            )
            if is_typed
            else pl.Schema()
        )
        # For numeric columns with tokens such as 1.200,50 or NA, output the parsed values.
        parsed_columns = {
            raw: name for raw, name in numeric_columns.items() if schema.get(raw) == pl.String
        }

        def append_predictions(raw: pl.DataFrame, inputs: pl.DataFrame, start: int) -> pl.DataFrame:
            columns = {}
            for name, output_name in self._output_names.items():
                cells = raw.get_column(name, default=None)
                if cells is None:
                    cells = pl.repeat(None, raw.height, dtype=pl.String, eager=True)
                if name in parsed_columns:
                    cells = inputs.get_column(parsed_columns[name]).cast(pl.Float64)
                elif schema:
                    cells = verbatim.cast_cells(cells, schema[name])
                columns[output_name] = cells
            predictions = self._predict_batch(inputs, start)
            self.flag_counts.update(
                dict(predictions["flag"].drop_nulls().value_counts().iter_rows())
            )
            if "row" in predictions:  # A row for each response.
                rows = predictions.drop_in_place("row") - start
                columns = {name: cells[rows] for name, cells in columns.items()}
            return pl.DataFrame(columns | predictions.to_dict())

        start = 0
        with Progress(self._source.size, "Predicting") as progress:
            for partition in source.partitions:
                for raw, inputs in verbatim.iter_batch_pairs(source.schemas, partition):
                    yield append_predictions(raw, inputs, start)
                    start += raw.height
                    if not hide_progress:
                        progress.show(start)
        if not start:
            empty = pl.DataFrame(
                schema={name: column_schema.dtype for name, column_schema in source.schemas.items()}
            )
            yield append_predictions(pl.DataFrame(), empty, 0)
