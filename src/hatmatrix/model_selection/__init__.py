"""Model selection by cross-validation."""

from hatmatrix.model_selection.compare import compare
from hatmatrix.model_selection.result import Comparison

__all__ = ["Comparison", "compare"]
