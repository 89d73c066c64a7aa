"""Select and name the estimates that a table or a coefficient plot shows."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.errors import HatmatrixError, OptionError, quote, suggest_name
from hatmatrix.formula.design import Design, unwrap_factor
from hatmatrix.formula.names import normalize_name, split_name
from hatmatrix.formula.term_spans import list_term_spans
from hatmatrix.formula.terms import expand_formula
from hatmatrix.inference.result import Inference
from hatmatrix.prediction.effects.estimates import Estimates
from hatmatrix.results.linear import LinearFit

# A term with more dummies than the first, or level-specific slopes than the second, is a nuisance.
_MAX_DUMMIES, _MAX_SLOPES = 12, 30


class Estimate(NamedTuple):
    """A coefficient, or a row of `Estimates`, with the name of its term."""

    term: str
    value: float
    se: float
    p: float
    lower: float
    upper: float


class ModelEstimates:
    """One model of a table or a plot: a linear fit, an `Inference` or `Estimates`."""

    def __init__(self, heading: str, result: Any, level: float) -> None:
        self.heading = heading
        self.result = result = result.inference() if isinstance(result, LinearFit) else result
        self.has_coefficients = isinstance(result, Inference)
        self.fit, columns = result.fit, result.columns(level)
        self.design: Design = self.fit.operator.design
        self.absorbed = [
            label for factor in self.design.formula.absorbed for label in factor.term_labels
        ]
        names = terms = columns["term"]
        if self.has_coefficients:
            terms = [span.name for span in list_term_spans(self.design) for _ in span.columns]
        else:
            names = result.labels
        keys = ("estimate", "se", "p", "lower", "upper")
        rows = np.column_stack([columns[key] for key in keys]).tolist()
        self.estimates = {
            name: Estimate(term, *row) for name, term, row in zip(names, terms, rows, strict=True)
        }

    @cached_property
    def dummy_terms(self) -> list[str]:
        return [span.name for span in list_term_spans(self.design) if span.is_dummies]

    @cached_property
    def nuisance_terms(self) -> list[str]:
        """The terms whose dummies serve as fixed effects. One term of interest always remains."""
        design, estimator = self.design, self.fit.covariance_estimator
        spans = list_term_spans(design)[design.formula.intercept :]
        units = [self.fit.spec.panel, self.fit.spec.time]
        units += estimator.cluster_columns if estimator else ()
        nuisance, periods = [], []
        for term, span in zip(design.formula.terms, spans, strict=True):
            width, levels = len(span.columns), [design.levels.get(v.text, ()) for v in term]
            if span.is_explicit or not any(levels) or width < 2:
                continue
            # Whoever absorbs some factors has already set the others apart.
            limit = _MAX_DUMMIES if span.is_dummies and not self.absorbed else _MAX_SLOPES
            if width > limit or span.name in units:
                nuisance.append(span.name)
            elif len(term) == 1 and not any(isinstance(level, str) for level in levels[0]):
                periods.append(span.name)
        # Beside a factor of units, one with numbers or dates as levels is taken for the periods.
        nuisance += periods if nuisance and not self.absorbed else []
        if nuisance and len(nuisance) == len(spans):
            nuisance.remove(min(spans, key=lambda span: len(span.columns)).name)
        return [span.name for span in spans if span.name in nuisance]

    def match_name(self, name: str) -> list[str]:
        """Return the names of the estimates that a coefficient's name or a term selects."""
        if name in self.estimates and self.has_coefficients:
            return [name]
        terms = {estimate.term for estimate in self.estimates.values()}
        requested = {name, normalize_name(name, {*terms, *self.estimates})}
        with suppress(HatmatrixError):
            for term in expand_formula(f"` ` ~ {name}").terms:
                label = ":".join(unwrap_factor(variable).label for variable in term)
                requested.add(normalize_name(label, terms))
        return [
            key
            for key, estimate in self.estimates.items()
            if requested & {key, estimate.term}
            # Estimates name a factor's contrasts by level, as in g[b].
            or (not self.has_coefficients and estimate.term.partition("[")[0] in requested)
        ]


def read_models(fits: Any, level: float = 0.95) -> list[ModelEstimates]:
    """Return a model for one result, for each of a sequence, or for each value of a mapping."""
    if not isinstance(fits, Mapping):
        items = fits if isinstance(fits, list | tuple) else [fits]
        fits = {f"({k})": fit for k, fit in enumerate(items, 1)}
    is_valid = (isinstance(fit, LinearFit | Inference | Estimates) for fit in fits.values())
    if not fits or not all(is_valid):
        raise OptionError(
            "fits must have coefficients with standard errors. Pass what ols(), inference() or "
            "estimate_effects() returned, a list of these, or a mapping from headings to them."
        )
    return [
        ModelEstimates(", ".join(map(str, key)) if isinstance(key, tuple) else str(key), fit, level)
        for key, fit in fits.items()
    ]


def list_fixed_effects(models: Sequence[ModelEstimates]) -> list[str]:
    """Return the terms that any model absorbs, or holds as nuisance dummies."""
    return list({term: 0 for model in models for term in model.absorbed + model.nuisance_terms})


def select_names(models: Sequence[ModelEstimates], keep: Any, drop: Any) -> list[str]:
    """Return the names that `keep` selects, in its order, or all but fixed effects; less `drop`."""
    if keep is not None:
        names = _match_names(models, "keep", keep)
    else:
        names, fixed_effects = [], set(list_fixed_effects(models))
        for model in models:
            hidden = fixed_effects.intersection(model.dummy_terms + model.nuisance_terms)
            # Beside fixed effects, the intercept is only the effect of their reference level.
            hidden = {*hidden, "Intercept"} if hidden and model.has_coefficients else set()
            names += [name for name, e in model.estimates.items() if e.term not in hidden]
    dropped = set(() if drop is None else _match_names(models, "drop", drop))
    return [name for name in dict.fromkeys(names) if name not in dropped]


def _match_names(models: Sequence[ModelEstimates], parameter: str, requested: Any) -> list[str]:
    is_list = isinstance(requested, Iterable) and not isinstance(requested, str)
    names = []
    for name in requested if is_list else [requested]:
        if not isinstance(name, str):
            raise OptionError(f"{parameter} takes names of terms or coefficients, got {name!r}.")
        matches = [match for model in models for match in model.match_name(name)]
        is_absorbed = any(normalize_name(name) in model.absorbed for model in models)
        # An absorbed fit has no intercept, so dropping it is harmless.
        if not matches and not (parameter == "drop" and (is_absorbed or name == "Intercept")):
            known = {e.term: 0 for model in models for e in model.estimates.values()}
            advice = suggest_name(name, known)
            advice = "It is absorbed: see get_fixed_effects()." if is_absorbed else advice
            raise OptionError(f"{parameter} names {quote(name)}, which no fit has. {advice}")
        names += matches
    return names


class Labels:
    """Replaces full names, or else the variables inside them: ``g[b]:x`` by `g` or `x`."""

    def __init__(self, labels: Mapping[str, str] | None) -> None:
        if not isinstance(labels, Mapping | None):
            raise OptionError(
                f"labels must map names to text, as in {{'educ': 'Years'}}, got {quote(labels)}."
            )
        self._labels = {str(name): str(text) for name, text in (labels or {}).items()}
        self._labels = {normalize_name(k): text for k, text in self._labels.items()} | self._labels

    def format_name(self, name: str) -> str:
        labels = self._labels
        if (
            key := normalize_name(name, labels) if labels and name not in labels else name
        ) in labels:
            return labels[key]
        parts = split_name(name)
        if ":".join(map("".join, parts)) != name:
            return name
        return ":".join(labels.get(v + level, labels.get(v, v) + level) for v, level in parts)
