"""Any smoother as a scikit-learn estimator."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from hatmatrix.api import smooth
from hatmatrix.diagnostics.cross_validation import predict_unchecked
from hatmatrix.errors import OptionError, UnknownOptionError, quote, suggest_name
from hatmatrix.model.smoother import Smoother
from hatmatrix.smoothers.registry import as_smoother

_PREFIX = "smoother__"


class Regressor(RegressorMixin, BaseEstimator):
    """Regress on all the columns of a numeric X, for `Pipeline` and `GridSearchCV`.

    Parameters
    ----------
    smoother : optional
        Such as ``hm.Spline()``, or its name. By default, `Linear`. Its settings can be searched
        as ``smoother__k`` and the like.

    Attributes
    ----------
    fit_ : Fit
        The fit of ``y ~ X``, whose methods take new rows as ``{"X": array}``.
    coef_, intercept_
        For `Linear` and `Ridge`. An aliased slope is zero.
    """

    __metadata_request__fit: ClassVar = {"sample_weight": None}

    def __init__(self, smoother: Smoother | str | None = None) -> None:
        self.smoother = smoother

    def fit(self, X: Any, y: Any, weights: Any = None, **params: Any) -> Self:
        """Fit, with optional relative precisions, as `weights` or as `sample_weight`.

        The signature omits `sample_weight`, as there it would promise the same result as repeating
        rows: a smoother that tunes itself on held-out rows cannot keep that promise.
        """
        for name in params.keys() - {"sample_weight"}:
            hint = suggest_name(name, ["sample_weight", "weights"])
            raise UnknownOptionError(f"there is no option {quote(name)}. {hint}")
        if params.get("sample_weight") is not None:
            if weights is not None:
                raise OptionError("weights and sample_weight are synonyms. Pass one.")
            weights = params["sample_weight"]
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32], y_numeric=True)
        data = {"X": X, "y": y, **({} if weights is None else {"weights": np.asarray(weights)})}
        column = None if weights is None else "weights"
        self.fit_ = smooth("y ~ X", data, self._resolve_smoother(), weights=column)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return a number for every row. For flags and intervals, use `fit_.predict`."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        return predict_unchecked(self.fit_.operator, {"X": X}, len(X))

    @property
    def coef_(self) -> np.ndarray:
        return self._get_coefficients()[1:]

    @property
    def intercept_(self) -> float:
        return float(self._get_coefficients()[0])

    def _get_coefficients(self) -> np.ndarray:
        check_is_fitted(self)
        if (coefficients := self.fit_.operator.get_coefficients()) is None:
            raise AttributeError(f"{self._resolve_smoother().name} has no coefficients.")
        return np.nan_to_num(coefficients)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        settings = self.smoother.as_dict() if deep and isinstance(self.smoother, Smoother) else {}
        return {"smoother": self.smoother, **{_PREFIX + k: v for k, v in settings.items()}}

    def set_params(self, **params: Any) -> Self:
        changes = {k.removeprefix(_PREFIX): v for k, v in params.items() if k.startswith(_PREFIX)}
        super().set_params(**{k: v for k, v in params.items() if not k.startswith(_PREFIX)})
        if changes and not params.items() <= self.get_params().items():
            self.smoother = self._resolve_smoother().with_settings(changes)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Training rows go into a pickle only if predicting needs them."""
        state = dict(super().__getstate__())
        if "fit_" in state:
            state["fit_"] = self.fit_.reduce_to_record(self.fit_.operator.needs_rows)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "fit_" in state:
            rebuild, arguments = state["fit_"]
            state = {**state, "fit_": rebuild(*arguments)}
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = str(self.smoother).casefold().startswith("constant")
        return tags

    def _resolve_smoother(self) -> Smoother:
        return as_smoother("Linear" if self.smoother is None else self.smoother)
