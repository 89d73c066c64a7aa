"""Cross-validate smoothers and formulas on shared folds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from hatmatrix.data.opening import attach_client, open_source, parse_file_arguments
from hatmatrix.diagnostics.cross_validation import FoldPlan, is_factor, plan_folds
from hatmatrix.errors import (
    FormulaError,
    OptionError,
    quote,
    quote_list,
    require_column_name,
    validate_integer,
    validate_keywords,
)
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.terms import inspect_formula
from hatmatrix.inference.covariance.cluster import Cluster
from hatmatrix.inference.covariance.hac import HAC
from hatmatrix.inference.covariance.registry import resolve_estimator
from hatmatrix.model.smoother import Smoother
from hatmatrix.model.spec import ModelSpec
from hatmatrix.model_selection.ranking import CONSTANT, LINEAR, recommend_candidate
from hatmatrix.model_selection.result import Comparison, LazyFits
from hatmatrix.model_selection.sampling import SharedSample
from hatmatrix.model_selection.scoring import Candidate, CrossValidation
from hatmatrix.results.fit import Fit
from hatmatrix.results.fitting import build_frame, fit_frame, make_fit, normalize_spec
from hatmatrix.smoothers.constant import Constant
from hatmatrix.smoothers.registry import as_smoother, list_smoothers

_SAMPLE_ROWS, _STREAMING_SAMPLE_ROWS = 5_000, 100_000


@validate_keywords
def compare(
    formula: str | Mapping[str, str] | Sequence[str],
    data: Any,
    smoothers: Iterable[Smoother | str] | None = None,
    *,
    weights: str | None = None,
    counts: str | None = None,
    sampling_weights: str | None = None,
    cluster: str | None = None,
    time: str | None = None,
    panel: str | None = None,
    missing: str = "drop",
    cov: Any = None,
    seed: int = 0,
    sample: int | None = None,
    client: Any = None,
) -> Comparison:
    """Rank smoothers and formulas by cross-validated RMSE on shared folds, and recommend one.

    Parameters
    ----------
    formula : str, or a mapping or list of them
        Several, with one response, are each paired with every smoother and compared on the rows
        that all can use.
    data, weights, counts, sampling_weights, missing
        As for `ols`.
    smoothers : sequence, optional
        Such as ``[Linear(), Spline(), KNN(k=5)]``. By default, all with their defaults; one that
        is far behind after the first folds is then not scored on the rest.
    cluster : str, optional
        A column whose clusters are held out entirely, to estimate the RMSE on new clusters.
    time : str, optional
        A column of numbers or dates: rows are predicted only from earlier ones.
    panel : str, optional
        The unit that `time` runs within. Without `time`, it is the default for `cluster`.
    cov : optional
        The covariance estimator of the `Linear` fit; by default it follows `cluster` or `time`.
        Without those, its time column is used, or its clusters unless they have fixed effects.
    seed : int
        Determines the folds and the sample.
    sample : int, optional
        The maximum number of rows to compare on; larger data are sampled at random. By default
        5,000, or 100,000 if every smoother streams.
    client : dask.distributed.Client, optional
        As for `ols`. The comparison itself runs locally, on the sample.
    """
    formulas, by_name = _resolve_formulas(formula), _resolve_smoothers(smoothers)
    if sample is None:
        all_stream = all(smoother.streams for smoother in by_name.values())
        sample = _STREAMING_SAMPLE_ROWS if all_stream else _SAMPLE_ROWS
    seed = validate_integer("seed", seed, 0, 2**64 - 1)
    sample = validate_integer("sample", sample, 20, 2**63 - 1)
    holdout = _make_holdout_estimator(cluster, time)
    spec = ModelSpec("", None, weights, counts, cov, time=time, panel=panel, missing=missing)
    spec = normalize_spec(replace(spec, sampling_weights=sampling_weights))
    estimator = resolve_estimator(cov or holdout or (Cluster(panel) if panel else "HC3"))
    roles = estimator.required_columns | (holdout or estimator).required_columns
    # A formula may have s() and te() if any of the smoothers fits them.
    spec = replace(spec, smoother=max(by_name.values(), key=attrgetter("fits_smooths")))
    source = attach_client(data, client)
    if len(formulas) > 1 and _is_single_use(source):
        texts = (text for text in formulas.values() if isinstance(text, str))
        source = open_source(source, [name for text in texts for name in inspect_formula(text)[0]])
    frames = {k: build_frame(replace(spec, formula=v), source, roles) for k, v in formulas.items()}
    _check_same_response(frames)
    if holdout is None:
        time, cluster = estimator.time_column, next(iter(estimator.cluster_columns), None)
        cluster = None if any(is_factor(f.design, cluster) for f in frames.values()) else cluster

    shared = SharedSample.draw(list(frames.values()), sample, seed)
    rows = shared.samples[0]
    plan = plan_folds(rows, cluster, time, seed)
    candidates = _list_candidates(list(formulas), by_name, shared, plan, sample)
    row_weights = rows.get_numbers(name) if (name := spec.weight_column) else np.ones(rows.size)
    validation = CrossValidation(
        candidates, row_weights[plan.test_rows], plan.groups[plan.test_rows]
    )
    # The first folds in time have the fewest rows, so they do not predict the final ranking.
    validation.run(eliminates=smoothers is None and time is None)
    notes = _make_notes(shared, plan, cluster or time)
    for name, candidate in list(candidates.items()):
        if candidate.error and (smoothers is not None or candidate.smoother.name == LINEAR):
            raise candidate.error
        if candidate.error:
            notes.append(f"{name} was left out: {candidates.pop(name).error}")
    columns, recommendation = _rank_candidates(validation, candidates, len(plan.splits))
    names = columns["smoother"]
    if eliminated := [name for name in names if candidates[name].is_eliminated]:
        notes.append(
            f"Dropped after the first folds, as far behind the best: {', '.join(eliminated)}. "
            "An RMSE marked ~ is estimated from those folds. Pass smoothers to score all folds."
        )
    if isinstance(formula, str):
        title = formula
    else:
        title = ", ".join(formulas)
        columns["smoother"] = [candidates[name].smoother.name for name in names]
        columns = {"formula": [candidates[name].formula_name for name in names], **columns}

    def fit_candidate(name: str) -> Fit:
        candidate = candidates[name]
        smoother, key = candidate.smoother, candidate.formula_name
        own_cov = cov or (holdout if spec.time is None else None)
        own = replace(spec, formula=formulas[key], smoother=smoother, time=spec.time_column)
        own = normalize_spec(replace(own, cov=own_cov if smoother.name == LINEAR else None))
        if candidate.is_fitted_in_full:
            return make_fit(own, candidate.operator)
        return fit_frame(own, frames[key])

    frame, last_fold = shared.frames[0], candidates[names[0]].folds[-1]
    dropped_rows = frame.dropped_rows
    if len(frames) > 1:
        missing_count = frame.inputs.source.size - shared.row_count - dropped_rows.zero_weight
        by_column = {k: v for f in shared.frames for k, v in f.dropped_rows.by_column.items()}
        dropped_rows = dropped_rows._replace(missing=missing_count, by_column=by_column)
    statistics = fit_frame(ModelSpec("", Constant()), last_fold.training).statistics._replace(
        method="Smoothers" if isinstance(formula, str) else "Formulas",
        n=shared.n,
        rows=shared.row_count,
        counts=counts,
        dropped_rows=dropped_rows,
    )
    heading = statistics.format_heading(title)
    heading[1:1] = [f"{name} = {text}" for name, text in formulas.items() if name != text]
    return Comparison(
        formulas[candidates[recommendation[0]].formula_name],
        columns,
        *recommendation,
        fits=LazyFits(names, fit_candidate),
        n=shared.n,
        dropped=dropped_rows.missing,
        scored=len(plan.test_rows),
        method=plan.description,
        notes=tuple(notes),
        eliminated=tuple(eliminated),
        _heading=heading,
        _uses_pandas=frame.inputs.source.pandas_index is not None,
    )


def _list_candidates(
    formula_names: list[str],
    smoothers: Mapping[str, Smoother],
    shared: SharedSample,
    plan: FoldPlan,
    max_rows: int,
) -> dict[str, Candidate]:
    """Return every pair of a formula and a smoother, named by whichever of the two vary."""
    candidates = {}
    for index, key in enumerate(formula_names):
        frame, folds = shared.frames[index], shared.make_folds(index, plan)
        is_small = shared.frame_sizes[index] <= max_rows and not frame.inputs.source.is_distributed
        for name, smoother in smoothers.items():
            if len(formula_names) > 1:
                name = f"{key}: {name}" if len(smoothers) > 1 else key
            candidates[name] = Candidate(key, smoother, folds, frame if is_small else None)
    return candidates


def _rank_candidates(
    validation: CrossValidation, candidates: Mapping[str, Candidate], fold_count: int
) -> tuple[dict[str, list[Any]], tuple[str, str]]:
    """Return the table, with the candidates' names under "smoother", and the recommendation."""
    scores = validation.compute_scores(fold_count)
    best = min(scores.rmse, key=lambda name: max(scores.rmse[name], scores.tolerance))
    effective_df = validation.map_tasks(Candidate.compute_effective_df, list(candidates.values()))
    rows = []
    for (name, candidate), df in zip(candidates.items(), effective_df, strict=True):
        if not candidate.is_eliminated:
            rows.append((name, scores.rmse[name], scores.compute_se(name, best), df))
            continue
        # Folds differ mostly in their noise, which adds alike to every candidate's squared error.
        own = validation.compute_scores(len(candidate.residuals))
        rmse = (scores.rmse[best] ** 2 + own.rmse[name] ** 2 - own.rmse[best] ** 2) ** 0.5
        rows.append((name, rmse, own.compute_se(name, best), df))
    rows.sort(key=lambda row: max(row[1], scores.tolerance))
    complexity = {
        name: (candidates[name].smoother.complexity_rank, df)
        for name, _, _, df in rows
        if name in scores.rmse
    }
    linear, constant = (
        [name for name in complexity if candidates[name].smoother.name == kind]
        for kind in (LINEAR, CONSTANT)
    )
    headers = ("smoother", "rmse", "se_difference", "effective_df")
    return (
        dict(zip(headers, map(list, zip(*rows, strict=True)), strict=True)),
        recommend_candidate(scores, complexity, linear, next(iter(constant), None)),
    )


def _make_notes(shared: SharedSample, plan: FoldPlan, held_out: str | None) -> list[str]:
    notes = []
    for frame in shared.frames:
        notes += [*frame.notes, *frame.inputs.make_dropped_rows_notes(frame.dropped_rows)]
        if frame.design.formula.smooths:
            notes.append(
                "Only Spline fits s() and te(). The others took their variables as plain terms."
            )
        if is_factor(frame.design, held_out):
            notes.append(
                f"{quote(held_out)} is both held out and a factor of the formula, so every test "
                "row has an unseen level, for which predict() gives no number. Remove the factor "
                "to choose a model for new levels."
            )
    if shared.n < (max_size := max(shared.frame_sizes)):
        notes.append(
            f"Compared on the {shared.n:,} rows that every formula can use. Each of fits uses all "
            f"the rows that its own formula can, up to {max_size:,}."
        )
    if (size := shared.samples[0].size) < shared.n:
        notes.append(
            f"Compared on a random sample of {size:,} of the {shared.n:,} rows; the effective df "
            f"are those of fits to {len(plan.splits[-1].train):,}. More rows favour flexible "
            "smoothers: raise sample (--sample) to see."
        )
    return list(dict.fromkeys(notes))


def _resolve_formulas(formula: Any) -> dict[str, str]:
    """Return the formulas by name. One without a name is named by its text."""
    if not isinstance(formula, Mapping | list | tuple):
        # `build_frame` rejects one that is not text.
        return {formula if isinstance(formula, str) else "": formula}
    pairs = formula.items() if isinstance(formula, Mapping) else ((f, f) for f in formula)
    if formulas := {str(name): text for name, text in pairs}:
        return formulas
    raise OptionError("formula is empty. Pass one formula, or several as {'name': 'y ~ x', ...}.")


def _is_single_use(data: Any) -> bool:
    """Return whether `data` is a pipe or a stream, which cannot be opened once for each formula."""
    paths = [file.path for file in parse_file_arguments(data)]
    is_pipe = any(path == "-" or Path(path).is_fifo() for path in paths)
    return is_pipe or isinstance(data, Iterator)


def _check_same_response(frames: Mapping[str, ModelFrame]) -> None:
    responses = dict.fromkeys(frame.design.formula.response.text for frame in frames.values())
    if len(responses) > 1:
        raise FormulaError(
            f"the formulas have different responses, {quote_list(list(responses))}, so their RMSEs "
            "are in different units. Give them one response, or score each fit on held-out rows "
            "with evaluate(original_units=True)."
        )


def _resolve_smoothers(smoothers: Any) -> dict[str, Smoother]:
    if smoothers is None:
        smoothers = list_smoothers()
    elif isinstance(smoothers, str) or not isinstance(smoothers, Iterable):
        smoothers = [smoothers]
    if by_name := {smoother.name: smoother for smoother in map(as_smoother, smoothers)}:
        return by_name
    raise OptionError("smoothers is empty, so there are no smoothers to compare. Omit it for all.")


def _make_holdout_estimator(cluster: object, time: object) -> Cluster | HAC | None:
    if cluster is not None and time is not None:
        raise OptionError(
            f"cluster={quote(cluster)} and time={quote(time)} are mutually exclusive. Pass cluster "
            "if new rows will come from new clusters, or time if they will come later."
        )
    if cluster is not None:
        return Cluster(require_column_name("cluster", cluster))
    return None if time is None else HAC(require_column_name("time", time))
