"""hatmatrix fit and predict, with --by or cbind()."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from hatmatrix.cli.batches import FilePredictions
from hatmatrix.cli.model import fit_from_options
from hatmatrix.cli.output import print_json
from hatmatrix.cli.table_writers import select_writer, write_output
from hatmatrix.data.file_source import FileSource
from hatmatrix.data.partitioned import ThreadExecutor
from hatmatrix.data.readers import File
from hatmatrix.data.readers.listing import list_files
from hatmatrix.errors import OptionError
from hatmatrix.prediction.predict import PredictionOptions
from hatmatrix.results.collection import FitCollection
from hatmatrix.results.routing import describe_new_columns

_PREDICTION_KEYWORDS = ("interval", "level", "method", "quantiles", "original_units")


def run_fit(options: Namespace) -> None:
    select_writer(options)
    has_table = options.json or options.output is not None
    if options.adjust is not None and not has_table:
        raise OptionError("--adjust applies to the whole table. Add --output OUT or --json.")
    fits: Any = fit_from_options(options)
    table: Any = fits.to_frame(options.level, adjust=options.adjust) if has_table else None
    if options.save is not None:
        keywords = {name: getattr(options, name) for name in ("include_data", "allow_identifying")}
        fits.save(options.save, **keywords)
    if options.output is not None:
        write_output(options, [table.fill_nan(None)])
    if not options.json:
        footer = "--output OUT or --json gives the whole table."
        if options.output is not None:
            footer = "The whole table was written to the --output file."
        summary = fits.summary()
        print(summary._replace(footer=[*summary.footer[:-1], footer]).text())
        return
    print_json(
        {
            "formula": fits.formula,
            "by": fits.by,
            "responses": fits.responses,
            "n": fits.n,
            "notes": fits.notes,
            "level": options.level,
            "failures": [{"key": key, "reason": reason} for key, reason in fits.failures.items()],
            "coefficients" if "term" in table else "fits": table.to_dicts(),
        }
    )


class RoutedPredictions(FilePredictions):
    """Predicts all rows first, so that each member is used once and finds its lags."""

    def __init__(
        self, fits: FitCollection, files: Sequence[File], options: PredictionOptions
    ) -> None:
        required, levels = describe_new_columns(fits)
        infos, notes = list_files(files, required)
        self._source = FileSource(infos, ThreadExecutor(), levels, notes, False)
        keywords = {name: getattr(options, name) for name in _PREDICTION_KEYWORDS}
        keywords["unseen"] = "average" if options.averages_unseen else None
        if not (options.interval or options.quantiles):
            del keywords["method"]
        self._predictions = fits.predict(self._source, **keywords)
        self._row_factor = len(fits.responses) or 1
        self._name_outputs([*options.column_names, *["response"] * bool(fits.responses)])

    def _predict_batch(self, inputs: Any, start: int) -> Any:
        return self._predictions.slice(start * self._row_factor, inputs.height * self._row_factor)
