"""Fast, accurate least squares with honest errors by default."""

import sys
from types import ModuleType
from typing import Any
lazy from importlib import import_module

from hatmatrix.pickle_paths import register_pickled_modules
lazy from hatmatrix.api import fit_rolling, gls, load, ols, smooth
lazy from hatmatrix.data.readers import File
lazy from hatmatrix.diagnostics.check import Check
lazy from hatmatrix.diagnostics.evaluation import Evaluation
lazy from hatmatrix.errors import (
    DataError,
    FormulaError,
    HatmatrixError,
    HatmatrixWarning,
    LimitError,
    ModelFileError,
    NeedsRowsError,
    OptionError,
    UnknownNameError,
)
lazy from hatmatrix.inference.covariance.bootstrap import Bootstrap
lazy from hatmatrix.inference.covariance.cluster import Cluster
lazy from hatmatrix.inference.covariance.hac import HAC
lazy from hatmatrix.inference.result import Inference
lazy from hatmatrix.linear.whitening.autoregressive import AR1
lazy from hatmatrix.model.spec import ModelSpec
lazy from hatmatrix.model_selection import compare
lazy from hatmatrix.prediction.effects.estimates import Estimates
lazy from hatmatrix.report import plot_coefficients, report, table
lazy from hatmatrix.results.collection import FitCollection
lazy from hatmatrix.results.fit import Fit
lazy from hatmatrix.results.linear import LinearFit
lazy from hatmatrix.results.rolling import RollingFit
lazy from hatmatrix.smoothers.constant import Constant
lazy from hatmatrix.smoothers.learned.boosting import Boosting
lazy from hatmatrix.smoothers.learned.forest import Forest
lazy from hatmatrix.smoothers.learned.network import Network
lazy from hatmatrix.smoothers.learned.tree import Tree
lazy from hatmatrix.smoothers.least_squares import Linear
lazy from hatmatrix.smoothers.local.kernel import Kernel
lazy from hatmatrix.smoothers.local.kernel_ridge import KernelRidge
lazy from hatmatrix.smoothers.local.knn import KNN
lazy from hatmatrix.smoothers.penalized.ridge import Ridge
lazy from hatmatrix.smoothers.penalized.spline import Spline

__version__ = "0.2.0"

__all__ = [
    "AR1",
    "HAC",
    "KNN",
    "Boosting",
    "Bootstrap",
    "Check",
    "Cluster",
    "Constant",
    "DataError",
    "Estimates",
    "Evaluation",
    "File",
    "Fit",
    "FitCollection",
    "Forest",
    "FormulaError",
    "HatmatrixError",
    "HatmatrixWarning",
    "Inference",
    "Kernel",
    "KernelRidge",
    "LimitError",
    "Linear",
    "LinearFit",
    "ModelFileError",
    "ModelSpec",
    "NeedsRowsError",
    "Network",
    "OptionError",
    "Ridge",
    "RollingFit",
    "Spline",
    "Tree",
    "UnknownNameError",
    "compare",
    "fit_rolling",
    "gls",
    "load",
    "ols",
    "plot_coefficients",
    "report",
    "smooth",
    "table",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("theory", "sklearn"):
        return import_module(f"hatmatrix.{name}")
    raise AttributeError(f"module 'hatmatrix' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "sklearn", "theory"]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `report` must not replace the function of the same name.
        if name != "report" or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
register_pickled_modules()
