"""One output row for each input row: the prediction, any bounds and quantiles, and a flag."""

from collections.abc import Iterable
from copy import copy
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.output_frames import make_table
from hatmatrix.data.source import Source
from hatmatrix.errors import LimitError, OptionError, quote, validate_choice, validate_level, warn
from hatmatrix.prediction.intervals import compute_t_quantiles, rescale_se
from hatmatrix.prediction.new_rows import (
    EXTRAPOLATION,
    FLAGS,
    FORECAST_COLUMNS,
    IMPUTED,
    NO_FLAG,
    NewBlock,
    NewRows,
    open_new_source,
)
from hatmatrix.prediction.original_units import ResponseInverse
from hatmatrix.prediction.predictor import Predictor
from hatmatrix.prediction.residual_sample import build_features
from hatmatrix.prediction.smearing import Smearing
lazy from hatmatrix.data.transformed import AppendedColumns, TransformedSource
lazy from hatmatrix.prediction.forecast.distribution import BlockForecaster
lazy from hatmatrix.prediction.forecast.later_rows import LaterRows, has_earlier_rows
lazy from hatmatrix.prediction.lagged_rows import compute_new_shifts
lazy from hatmatrix.prediction.unseen_levels import LevelAverager

_MAX_VALUES = 500_000_000
_MAX_QUANTILES = 1_000


class PredictionOptions(NamedTuple):
    interval: str | None
    level: float
    method: str
    quantiles: tuple[float, ...]
    original_units: bool
    averages_unseen: bool = False
    is_forecast: bool = False
    """Whether it is for `Fit.forecast`, which does not flag a later time as an extrapolation."""

    @classmethod
    def parse(
        cls,
        interval: Any,
        level: float,
        method: Any,
        quantiles: Any,
        original_units: bool,
        unseen: Any = None,
    ) -> Self:
        validate_level(level)
        if interval is not None:
            # R calls the interval for the mean "confidence".
            interval = "mean" if interval == "confidence" else interval
            interval = validate_choice("interval", interval, ["prediction", "mean"])
        values = [] if quantiles is None else quantiles
        values = list(values) if isinstance(values, Iterable) else [values]
        is_valid = all(isinstance(q, Real) and 0 < float(q) < 1 for q in values)
        if len(values) > _MAX_QUANTILES or not is_valid:
            raise OptionError(
                f"quantiles must be at most {_MAX_QUANTILES:,} fractions between 0 and 1, such as "
                f"[0.1, 0.5, 0.9], got {quote(quantiles)}."
            )
        if method is not None and interval is None and not values:
            raise OptionError(f"method={quote(method)} requires interval or quantiles.")
        if interval is None and level != 0.95:
            warn(f"level={level} has no effect without interval='prediction' or 'mean'.")
        method = validate_choice("method", method or "local", ["local", "classical", "bootstrap"])
        distinct = tuple(dict.fromkeys(map(float, values)))
        if unseen is not None:
            validate_choice("unseen", unseen, ["average"])
        return cls(interval, float(level), method, distinct, bool(original_units), bool(unseen))

    @property
    def column_names(self) -> list[str]:
        bounds = ("lower", "upper") if self.interval else ()
        quantiles = (f"q{q:.15g}" for q in self.quantiles)
        return ["prediction", *bounds, *quantiles, *["se"] * (self.interval == "mean")]

    def get_probabilities(self, is_increasing: bool) -> tuple[list[float], list[float]]:
        """Return those of the mean and of a new observation, on the scale of the response."""
        bounds = [(1 - self.level) / 2, (1 + self.level) / 2]
        of_mean = bounds * (self.interval == "mean")
        predictive = [*bounds * (self.interval == "prediction"), *self.quantiles]
        if is_increasing:
            return of_mean, predictive
        return of_mean[::-1], [1 - p for p in predictive]


def predict(predictor: Predictor, new: Any, options: PredictionOptions, quiet: bool = False) -> Any:
    """Return the frame of `Fit.predict`. `quiet` suppresses the warning about missing bounds."""
    columns, index = compute_predictions(predictor, new, options, quiet)
    return make_table(columns, index is not None, index, nulls=True)


def derive_columns(
    predictor: Predictor, source: Source, options: PredictionOptions
) -> AppendedColumns:
    """Return the lags of new rows, and what turns the prediction of a later row into a forecast.

    An interval for the mean, or by a `method` other than the default, is the regression's own.
    """
    forecaster, is_default = predictor.forecaster, options.method == "local"
    if forecaster and is_default and options.interval != "mean" and forecaster.time in source.names:
        with_scale = bool(options.interval or options.quantiles or options.original_units)
        return LaterRows(forecaster, source).compute_columns(with_scale, options.original_units)
    return compute_new_shifts(predictor.operator.design, source)


def compute_predictions(
    predictor: Predictor, new: Any, options: PredictionOptions, quiet: bool = False
) -> tuple[dict[str, Any], Any]:
    """Return the columns of `predict`, and the pandas index of `new` if it has one."""
    operator = predictor.operator
    if options.interval == "mean" and (reason := operator.mean_interval_refusal):
        raise OptionError(
            f"interval='mean' is not available for this {type(operator.settings).__name__} fit: "
            f"{reason}. Pass interval='prediction', or fit Spline or KernelRidge."
        )
    if predictor.has_sampling_weights and options.method != "local":
        raise OptionError(
            f"method={options.method!r} takes weights as precisions, and this fit has "
            "sampling_weights. Omit method."
        )
    source = None
    if predictor.forecaster is not None:
        new = open_new_source(operator.design, new)
        if FORECAST_COLUMNS[0] not in new.columns:
            derived = derive_columns(predictor, new, options)
            new = TransformedSource(new, derived) if derived.columns else new
        source = new if FORECAST_COLUMNS[0] in new.columns else None
    job = _BlockPredictor(predictor, options, source)
    rows = NewRows(operator, new, predictor.weights if job.needs_weights else None)
    if rows.source.size * len(options.quantiles) > _MAX_VALUES:
        raise LimitError(
            f"{len(options.quantiles):,} quantiles of {rows.source.size:,} rows exceed the limit "
            f"of {_MAX_VALUES:,} values. Pass fewer quantiles, or predict in batches."
        )
    job.load_models(predictor)
    names = options.column_names
    predict_block = (
        job.make_averager(rows).predict_block if options.averages_unseen else job.predict_block
    )
    parts = rows.map_blocks(predict_block) or [[*np.empty((len(names), 0)), np.empty(0, "i1")]]
    *values, flags = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    if (
        options.interval == "mean"
        and not quiet
        and (np.isnan(values[1]) > np.isnan(values[0])).any()
    ):
        warn(
            "interval='mean' is null for some rows: their mean depends on a row with leverage 1, "
            "or on a cluster with its own fixed effect, whose error variance is not estimable. "
            "method='classical' gives bounds that assume independent, homoskedastic errors."
        )
    columns = {**dict(zip(names, values, strict=True)), "flag": Categorical(flags, FLAGS)}
    return columns, rows.source.pandas_index


class _BlockPredictor:
    """It is pickled for Dask workers, so it holds fitted models and never the `Predictor`."""

    def __init__(
        self, predictor: Predictor, options: PredictionOptions, later: Source | None = None
    ) -> None:
        """`later` is the source, if it has `FORECAST_COLUMNS`."""
        self._operator, self._options = predictor.operator, options
        self._n, self._sigma, self._df = predictor.n, predictor.sigma, predictor.residual_df
        self._has_later = later is not None
        self._has_earlier = later is None or has_earlier_rows(later)
        forecaster, design = predictor.forecaster, predictor.operator.design
        level = forecaster.recursion.level if forecaster and not self._has_earlier else None
        inverse = ResponseInverse(design, level) if options.original_units else None
        self._inverse, self._is_smeared = inverse, inverse is not None and not inverse.is_affine
        is_increasing = inverse is None or inverse.is_increasing
        self._of_mean, self._predictive = options.get_probabilities(is_increasing)
        is_local_mean = self._of_mean and predictor.make_mean_error is None
        is_local = options.method == "local" and bool(self._predictive or is_local_mean)
        self._needs_distribution = is_local or self._is_smeared
        self.needs_weights = bool(self._predictive) or self._needs_distribution
        self._needs_distribution &= self._has_earlier

    def load_models(self, predictor: Predictor) -> None:
        """Fit the models that the options need, before the pass over the new rows starts."""
        method = self._options.method
        self._detector = predictor.extrapolation_detector
        self._has_leverage = self._detector.leverage_model is self._operator
        if self._has_later:
            self._forecaster = BlockForecaster.from_predictor(predictor, self.needs_weights)
        if self._options.is_forecast and predictor.forecaster:
            self._detector = predictor.forecaster.exclude_time(self._detector)
        if not self._has_earlier:
            return
        # Studentized residuals omit the variance of the prediction; held-out ones include it.
        self._is_inflated = self._has_leverage and predictor.cluster_holdout is None
        uses_variance = (self._predictive and method == "local") or method == "classical"
        self._added_variance = self._operator.make_added_variance() if uses_variance else None
        if self._needs_distribution:
            self._distribution = predictor.residual_distribution
        if self._is_smeared:
            self._calibration = predictor.smearing_calibration
        if method == "bootstrap":
            self._bootstrap = predictor.bootstrap
        if method == "local" and self._of_mean:
            self._mean_error = predictor.mean_error
        if method != "classical" and self._predictive:
            predictor.residual_distribution.warn_of_short_tails(self._predictive)

    def make_averager(self, rows: NewRows) -> LevelAverager:
        rows.warns_of_unseen_levels = False
        on_response_scale = copy(self)
        on_response_scale._inverse = None
        return LevelAverager(
            self._operator,
            rows.accept_unseen_effects(),
            self._detector.level_sizes,
            self.predict_block,
            on_response_scale.predict_block,
            self._inverse,
            [*self._of_mean, *self._predictive],
            len(self._of_mean),
        )

    def predict_block(self, new: NewBlock) -> list[np.ndarray]:
        """Return each column of the result, with the flags last."""
        if new.matrix.size == len(new.flags):
            return [*self._predict_usable(new), new.flags]
        values = np.full((len(self._options.column_names), len(new.flags)), np.nan)
        if new.matrix.size:
            values[:, new.usable] = self._predict_usable(new)
        return [*values, new.flags]

    def _predict_usable(self, new: NewBlock) -> list[np.ndarray]:
        operator, variance = self._operator, None
        mean = operator.predict(new.matrix)
        if new.offset is not None:
            mean = mean + new.offset
        if self._has_leverage or self._options.method == "classical":
            variance = operator.compute_unscaled_variance(new.matrix)
        is_outside = self._detector.flag_rows(new, variance if self._has_leverage else None)
        flags = NO_FLAG + is_outside.view(np.int8) * (EXTRAPOLATION - NO_FLAG)
        imputation = operator.design.states.imputation
        if imputation.values and (mask := imputation.find_unexpected_rows(new.columns)) is not None:
            flags[mask] = IMPUTED
        new.flags[new.usable] = np.maximum(flags, new.flags[new.usable])
        values = self._compute_values(new, mean, variance) if self._has_earlier else []
        if not self._has_later:
            return values
        return self._forecaster.overwrite_later_rows(
            values, new, mean, variance, self._predictive, self._inverse
        )

    def _compute_values(self, new: NewBlock, mean: np.ndarray, variance: Any) -> list[np.ndarray]:
        operator, features = self._operator, None
        if self._added_variance is not None:
            variance = variance + self._added_variance(new.matrix)
        if self._needs_distribution:
            features = build_features(
                operator.design, new.columns, new.variables, mean, new.weights
            )
        scale = 1.0 if new.weights is None else 1 / np.sqrt(new.weights)
        bounds = quantiles = np.empty((0, len(mean)))
        se: list[np.ndarray] = []
        if self._of_mean:
            bounds, *se = self._compute_mean_offsets(new, variance, features)
        if self._predictive:
            quantiles = self._compute_predictive_offsets(new, variance, features, scale)
        if (inverse := self._inverse) is None:
            return [mean, *(mean + bounds), *(mean + quantiles), *se]
        if features is None or not self._is_smeared:
            values = list(inverse.apply(mean, np.vstack([np.zeros_like(mean), bounds, quantiles])))
        else:
            smearing = Smearing(inverse, self._distribution, features, scale, self._calibration)
            limits = smearing.compute_bounds(bounds, self._of_mean, self._n) if se else ()
            values = [smearing.compute_mean(), *limits, *inverse.apply(mean, quantiles)]
        return values + [rescale_se(each, bounds, values[1:3]) for each in se]

    def _compute_mean_offsets(
        self, new: NewBlock, variance: Any, features: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets of the bounds, and the standard error."""
        df: Any = self._df
        if self._options.method == "bootstrap":
            # The normal quantiles one standard deviation either side of the mean.
            probabilities = [*self._of_mean, 0.158655, 0.841345]
            offsets = self._bootstrap.compute_offsets(new.matrix, 0.0, probabilities)
            return offsets[:2], (offsets[3] - offsets[2]) / 2
        if self._options.method == "classical":
            se = self._sigma * np.sqrt(variance)
        elif self._mean_error is not None:
            se, df = self._mean_error(new.matrix)
        else:
            error_variance = self._distribution.compute_expectation(features, np.square)
            se = np.sqrt(self._operator.estimate_mean_squared_error(new.matrix, error_variance))
        return compute_t_quantiles(se, df, self._of_mean), se

    def _compute_predictive_offsets(
        self, new: NewBlock, variance: Any, features: Any, scale: Any
    ) -> np.ndarray:
        if self._options.method == "bootstrap":
            return self._bootstrap.compute_offsets(new.matrix, scale, self._predictive)
        if self._options.method == "classical":
            sd = self._sigma * np.sqrt(scale**2 + variance)
            return compute_t_quantiles(sd, self._df, self._predictive)
        inflation = np.sqrt(1 + variance / scale**2) if self._is_inflated else None
        quantiles = self._distribution.compute_quantiles(features, self._predictive, inflation)
        return quantiles if new.weights is None else quantiles * scale
