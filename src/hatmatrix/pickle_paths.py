"""The module paths under which 0.2.0 pickled fits and settings. Saved pickles must still load."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_SMOOTHERS = "constant forest kernel kernel_ridge knn linear network ridge spline tree"
_PATHS = [
    "data.files",
    "data.files.options",
    "fit",
    "fit.base",
    "generalized",
    "generalized.autoregressive",
    "inference.settings",
    "smoothers.catalogue",
    *(f"smoothers.catalogue.{name}" for name in _SMOOTHERS.split()),
]


class _PickledModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "_unpickled":
            return import_module("hatmatrix.results.fit")._unpickled
        package = sys.modules["hatmatrix"]
        if name[0].isupper() and name in package.__all__:
            return getattr(package, name)
        raise AttributeError(name)


def register_pickled_modules() -> None:
    for path in _PATHS:
        sys.modules[f"hatmatrix.{path}"] = _PickledModule(f"hatmatrix.{path}")
