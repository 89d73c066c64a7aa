"""Cross-validate candidates. Each is tuned and fitted again in every fold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.diagnostics.cross_validation import Fold, PairedScores
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.driver import parallel_map
from hatmatrix.engine.threads import limit_blas_threads
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.operator import Operator
from hatmatrix.model.smoother import Smoother

# A candidate is eliminated if the best has a lower RMSE by this fraction, at this confidence.
_ELIMINATION_MARGIN, _ELIMINATION_CONFIDENCE = 0.1, 0.99
_MIN_ELIMINATION_GROUPS = 15
# Smaller fits mostly hold the GIL, and threads slow them down.
_MIN_THREADED_ROWS = 400


@dataclass(eq=False)
class Candidate:
    """A smoother on one formula's folds, and its results so far.

    Attributes
    ----------
    full_frame : ModelFrame or None
        All rows, if they are few enough to fit during the comparison.
    residuals : list of ndarray
        The held-out residuals of the first folds.
    operator : Operator
        Fitted to `full_frame` if `is_fitted_in_full`, and else to the last fold that was scored.
    """

    formula_name: str
    smoother: Smoother
    folds: Sequence[Fold]
    full_frame: ModelFrame | None
    residuals: list[np.ndarray] = field(default_factory=list)
    operator: Any = None
    is_fitted_in_full: bool = False
    error: HatmatrixError | None = None

    @property
    def is_eliminated(self) -> bool:
        return len(self.residuals) < len(self.folds)

    def compute_effective_df(self) -> float:
        sum_leverages = partial(_sum_leverages, self.operator)
        (trace,) = self.operator.scan_blocks(partial(ReduceAccumulator, sum_leverages))
        return round(float(trace), 9)


class CrossValidation:
    """`weights` and `groups` are those of the test rows, fold after fold."""

    def __init__(
        self, candidates: Mapping[str, Candidate], weights: np.ndarray, groups: np.ndarray
    ) -> None:
        self._candidates, self._weights, self._groups = candidates, weights, groups
        folds = next(iter(candidates.values())).folds
        response = np.concatenate([fold.response for fold in folds])
        self._tolerance = 1e-9 * np.ptp(response) + 1e-14 * np.abs(response).max()
        self._fold_ends = np.cumsum([len(fold.response) for fold in folds])

    def run(self, eliminates: bool) -> None:
        """Score every fold. With `eliminates`, stop in-memory smoothers that are far behind."""
        fold_count, active = len(self._fold_ends), list(self._candidates)
        for stop in range(1, fold_count) if eliminates else ():
            self._score_folds(active, stop)
            scores = self.compute_scores(stop)
            best = min(scores.rmse, key=scores.rmse.__getitem__, default="")
            active = [name for name in scores.rmse if not self._is_behind(scores, name, best)]
        self._score_folds(active, fold_count)
        if not (rmse := self.compute_scores(fold_count).rmse):
            return
        # The early leader may have failed in a later fold, which reopens the comparison.
        best, resumed = min(rmse, key=rmse.__getitem__), []
        for name, candidate in self._candidates.items():
            if candidate.is_eliminated and not candidate.error:
                scores = self.compute_scores(len(candidate.residuals))
                is_close = rmse[best] > (1 - _ELIMINATION_MARGIN) * scores.rmse[name]
                resumed += [name] * (is_close or not self._is_behind(scores, name, best))
        self._score_folds(resumed, fold_count)

    def compute_scores(self, fold_count: int) -> PairedScores[str]:
        """Return the scores on the first `fold_count` folds, of the candidates that have them."""
        rows = slice(self._fold_ends[fold_count - 1])
        scores = PairedScores[str](self._weights[rows], self._groups[rows], self._tolerance)
        for name, candidate in self._candidates.items():
            if len(candidate.residuals) >= fold_count and not candidate.error:
                scores.add_model(name, np.concatenate(candidate.residuals[:fold_count]))
        return scores

    def _is_behind(self, scores: PairedScores[str], name: str, best: str) -> bool:
        return (
            not self._candidates[name].smoother.streams
            and scores.group_count >= _MIN_ELIMINATION_GROUPS
            and scores.is_better(best, name, _ELIMINATION_MARGIN, _ELIMINATION_CONFIDENCE)
        )

    def _score_folds(self, names: Iterable[str], stop: int) -> None:
        """Score the remaining folds below `stop`, and after the last one fit any `full_frame`."""
        jobs: list[tuple[Candidate, Fold | None]] = []
        for candidate in map(self._candidates.__getitem__, names):
            jobs += [(candidate, fold) for fold in candidate.folds[len(candidate.residuals) : stop]]
            if stop == len(candidate.folds) and candidate.full_frame is not None:
                jobs.append((candidate, None))
        outcomes = self.map_tasks(_run_job, jobs)
        for (candidate, fold), outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, HatmatrixError):
                candidate.error = candidate.error or outcome
            else:
                candidate.operator, residuals = outcome
                candidate.is_fitted_in_full = fold is None
                candidate.residuals += [] if fold is None else [residuals]

    def map_tasks[T](self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        if items and self._fold_ends[-1] >= _MIN_THREADED_ROWS:
            return parallel_map(function, items, "Cross-validating smoothers")
        # The matrices are small, so BLAS threads would mostly wait.
        with limit_blas_threads(), np.errstate(all="ignore"):
            return list(map(function, items))


def _run_job(job: tuple[Candidate, Fold | None]) -> tuple[Operator, Any] | HatmatrixError:
    candidate, fold = job
    frame: Any = candidate.full_frame if fold is None else fold.training
    try:
        operator = candidate.smoother.fit(frame)
        return operator, fold and fold.compute_residuals(operator)
    except HatmatrixError as error:
        return error


def _sum_leverages(operator: Operator, block: Block) -> tuple[float]:
    leverages = operator.compute_leverages(block)
    return (leverages.sum() if block.counts is None else leverages @ block.counts,)
