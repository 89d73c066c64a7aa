"""Squared bias, variance and mean squared error: as scalars, tables and a plot."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.display.summary import Summary, truncate_middle
from hatmatrix.errors import OptionError, escape_nonprintable, format_count, quote, validate_choice
from hatmatrix.theory.result import Columns, Result, format_table
lazy from hatmatrix.display.plots import NotebookFigure

_STATISTICS = ("squared_bias", "variance", "mse")
_STATISTICS_WITH_SE = (*_STATISTICS, *(f"{name}_se" for name in _STATISTICS))


class MseDecomposition(NamedTuple):
    """Squared bias, variance and MSE, then their Monte Carlo SEs, for each of m estimands."""

    bias: np.ndarray  # (m,)
    elementwise: np.ndarray  # (6, m)
    average: np.ndarray  # (6,)

    @classmethod
    def from_moments(cls, bias: np.ndarray, variance: np.ndarray) -> MseDecomposition:
        elementwise = np.array([bias**2, variance, bias**2 + variance, *np.zeros((3, len(bias)))])
        return cls(bias, elementwise, elementwise.mean(axis=1))

    @classmethod
    def from_draws(cls, deviations: np.ndarray) -> MseDecomposition:
        """Estimate without bias from `deviations`, shape (draws, m), with jackknife SEs."""
        draws, bias = len(deviations), deviations.mean(axis=0)
        squares = (deviations - bias) ** 2
        variance, mse = squares.sum(axis=0) / (draws - 1), np.mean(deviations**2, axis=0)
        # Leaving out one draw shifts each statistic by (constant - term) / (draws - 1).
        variance_terms, mse_terms = squares * (draws / (draws - 2)), deviations**2
        jackknife_terms = (mse_terms - variance_terms, variance_terms, mse_terms)
        elementwise = [
            mse - variance,
            variance,
            mse,
            *(m.std(axis=0, ddof=1) for m in jackknife_terms),
        ]
        average = [
            *np.mean(elementwise[:3], axis=1),
            *(m.mean(axis=1).std(ddof=1) for m in jackknife_terms),
        ]
        scale = np.repeat([1, draws**-0.5], 3)
        return cls(bias, np.array(elementwise) * scale[:, None], np.array(average) * scale)


class Risk(NamedTuple):
    draws: int  # 0 if the statistics are exact
    predictions: MseDecomposition
    coefficients: MseDecomposition | None


@dataclass(frozen=True, eq=False, repr=False)
class BiasVariance(Result):
    """The MSE decomposition of one or more estimators. Print it for a summary.

    `squared_bias`, `variance` and `mse` are averages over the predictions, and are measured from
    the true mean: they exclude a new observation's error variance. For a list, each is an array.
    """

    smoothers: tuple[str, ...]
    _risks: list[Risk]
    _rows: Columns
    _terms: Columns
    _path: tuple[str, np.ndarray] | None
    _is_sequence: bool
    _pandas: bool = False

    @property
    def squared_bias(self) -> Any:
        return self._get_statistic("squared_bias")

    @property
    def variance(self) -> Any:
        return self._get_statistic("variance")

    @property
    def mse(self) -> Any:
        return self._get_statistic("mse")

    def predictions(self) -> Any:
        """Return a row for each smoother and prediction."""
        return self._make_long_frame(self._rows, self._get_decompositions("predictions"))

    def coefficients(self) -> Any:
        """Return a row for each coefficient of each smoother that has any."""
        return self._make_long_frame(self._terms, self._get_decompositions("coefficients"))

    def plot(self, term: str | None = None) -> Any:
        """Plot against the tuning parameter, for the predictions or the coefficient `term`.

        Return a Matplotlib figure. Error bars are ±2 Monte Carlo standard errors.
        """
        if term is None:
            selected = {
                k: part.average for k, part in self._get_decompositions("predictions").items()
            }
        else:
            parts, names = self._get_decompositions("coefficients"), self._terms["term"]
            column = names.index(validate_choice("coefficient", term, names))
            selected = {k: part.elementwise[:, column] for k, part in parts.items()}
        figure = NotebookFigure(figsize=(6.4, 3.6), layout="constrained")
        axes, statistics = figure.subplots(), np.array(list(selected.values()))
        if self._path is None:
            positions = np.arange(len(selected), dtype=float)
            labels = [escape_nonprintable(truncate_middle(self.smoothers[k], 30)) for k in selected]
            axes.set_xticks(positions, labels, rotation=20, ha="right", parse_math=False)
            axes.set_xlim(-0.5, len(positions) - 0.5)
        else:
            name, values = self._path
            positions, statistics = np.sort(values), statistics[values.argsort()]
            axes.set_xlabel(name)
            if positions[-1] > 30 * (smallest := positions[positions > 0][0]):
                axes.set_xscale("log") if positions[0] else axes.set_xscale(
                    "symlog", linthresh=smallest
                )
        for k, label in enumerate(("squared bias", "variance", "mean squared error")):
            style = "so^"[k] + ("" if self._path is None else ("--", ":", "-")[k])
            bars = 2 * statistics[:, k + 3] if statistics[:, k + 3].any() else None
            axes.errorbar(positions, statistics[:, k], bars, fmt=style, markersize=4, label=label)
        subject = "predictions" if term is None else f"the coefficient {quote(term)}"
        axes.set_title(f"MSE of {subject}", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        return figure

    def summary(self) -> Summary:
        columns, draws = self._get_columns(), max(risk.draws for risk in self._risks)
        table = {name: columns[name] for name in ("smoother", *_STATISTICS)}
        footer = "All are exact, from the smoothers' weights."
        if draws:
            pairs = zip(columns["draws"], columns["mse_se"], strict=True)
            table["mse_se"] = [se if count else "exact" for count, se in pairs]
            footer = f"mse_se is the Monte Carlo standard error, from {draws:,} simulated samples."
        heading = f"MSE of predictions, averaged over {format_count(len(self._rows['row']), 'row')}"
        return Summary([heading], format_table(table), [footer])

    def _get_columns(self) -> Columns:
        statistics = np.array([risk.predictions.average for risk in self._risks]).T
        return {
            "smoother": list(self.smoothers),
            **dict([self._path] if self._path else []),
            **dict(zip(_STATISTICS_WITH_SE, statistics, strict=True)),
            "draws": [risk.draws for risk in self._risks],
        }

    def _get_statistic(self, name: str) -> Any:
        values = self._get_columns()[name]
        return values if self._is_sequence else float(values[0])

    def _get_decompositions(self, attribute: str) -> dict[int, MseDecomposition]:
        selected = {
            k: part for k, risk in enumerate(self._risks) if (part := getattr(risk, attribute))
        }
        if not selected:
            raise OptionError(
                "there are no coefficients to evaluate. That needs Linear(), Ridge() or a function "
                "that returns them and, if the design is singular, a truth given as coefficients."
            )
        return selected

    def _make_long_frame(self, identifiers: Columns, parts: dict[int, MseDecomposition]) -> Any:
        statistics = np.concatenate([part.elementwise for part in parts.values()], axis=1)
        return self._make_frame(
            {
                "smoother": [self.smoothers[k] for k, part in parts.items() for _ in part.bias],
                **{name: np.tile(values, len(parts)) for name, values in identifiers.items()},
                "bias": np.concatenate([part.bias for part in parts.values()]),
                **dict(zip(_STATISTICS_WITH_SE, statistics, strict=True)),
            }
        )
