"""Additive functions of the features: piecewise linear terms, plus a value for each level."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.primitives.interpolation import add_piecewise_linear, find_bins

MAX_KNOTS = 15


class Features(NamedTuple):
    """The predictors of the residuals. `numbers` starts with the fitted value."""

    numbers: Sequence[np.ndarray]
    codes: Sequence[np.ndarray]
    levels: Sequence[int]


class Effect(NamedTuple):
    """One term of three functions: `values` has a column for each knot or level."""

    feature: int
    knots: np.ndarray | None
    values: np.ndarray


class Axis(NamedTuple):
    """A factor if `edges` is None, and else a numeric feature that is binned at them."""

    feature: int
    edges: np.ndarray | None


class Partition:
    """The cells formed by crossing some axes. `levels` has the level count of every factor."""

    def __init__(self, axes: Sequence[Axis], levels: Sequence[int]) -> None:
        self.axes = axes
        self._shape = [levels[j] if edges is None else len(edges) + 1 for j, edges in axes]
        self.size = math.prod(self._shape)

    def assign_cells(self, features: Features) -> np.ndarray:
        cells: Any = None
        for (j, edges), count in zip(self.axes, self._shape, strict=True):
            index = features.codes[j] if edges is None else find_bins(features.numbers[j], edges)
            cells = index if cells is None else cells * count + index
        return cells


class AdditiveModel(NamedTuple):
    """A location and two log scales. `corrections` add a value in each cell of a partition."""

    constants: np.ndarray
    effects: Sequence[Effect]
    corrections: Sequence[tuple[Partition, np.ndarray]] = ()

    def evaluate(self, features: Features, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the location and the two scales, shape (3, m). Terms are flat past their knots."""
        out = np.empty((3, len(features.numbers[0][rows])))
        out[:] = self.constants[:, None]
        for feature, knots, values in self.effects:
            x = (features.codes if knots is None else features.numbers)[feature][rows]
            if knots is None:
                out += values.take(x, axis=1)
            else:
                add_piecewise_linear(x, knots, values, out)
        for partition, values in self.corrections:
            (feature, edges), *others = partition.axes
            if others or edges is None or not len(edges) or values[:, len(edges) // 2].any():
                out += values.take(partition.assign_cells(features)[rows], axis=1)
                continue
            # Usually only the tails are corrected: skip the rows in the central run of zeros.
            x, cells = features.numbers[feature][rows], np.flatnonzero(values.any(axis=0))
            bounds, is_low = np.r_[-np.inf, edges, np.inf], cells < len(edges) // 2
            low = bounds[cells[is_low].max(initial=-1) + 1]
            high = bounds[cells[~is_low].min(initial=len(edges) + 1)]
            tails = np.flatnonzero((x < low) | (x >= high))
            out[:, tails] += values.take(find_bins(x[tails], edges), axis=1)
        np.exp(out[1:], out=out[1:])
        return out

    def to_record(self) -> dict[str, Any]:
        effects = [
            {"feature": j, "knots": None if knots is None else knots.tolist(), "values": v.tolist()}
            for j, knots, v in self.effects
        ]
        corrections = [
            {
                "axes": [[j, None if e is None else e.tolist()] for j, e in partition.axes],
                "values": values.tolist(),
            }
            for partition, values in self.corrections
        ]
        return {"constants": self.constants.tolist(), "pieces": effects, "corrections": corrections}

    @classmethod
    def from_record(
        cls, record: dict[str, Any], numbers: int, levels: Sequence[int]
    ) -> AdditiveModel:
        def read_axis(feature: Any, edges: Any, min_count: int, max_count: int) -> Axis:
            count = len(levels) if edges is None else numbers
            if type(feature) is not int or not 0 <= feature < count:
                raise ValueError(f"the residual model has no feature {feature!r}")
            if edges is not None:
                edges = validate_floats(edges, (len(edges),))
                if not min_count <= len(edges) <= max_count or (edges[1:] <= edges[:-1]).any():
                    raise ValueError(
                        f"the residual model needs {min_count} to {max_count} sorted knots"
                    )
            return Axis(feature, edges)

        effects, corrections = [], []
        for effect in record["pieces"]:
            feature, knots = read_axis(effect["feature"], effect["knots"], 2, MAX_KNOTS)
            size = levels[feature] if knots is None else len(knots)
            effects.append(Effect(feature, knots, validate_floats(effect["values"], (3, size))))
        for item in record.get("corrections", ()):
            axes = [read_axis(axis[0], axis[1], 0, 255) for axis in item["axes"]]
            partition = Partition((axes[0], *axes[1:]), levels)
            corrections.append((partition, validate_floats(item["values"], (3, partition.size))))
        return cls(validate_floats(record["constants"], (3,)), effects, corrections)


def validate_floats(values: object, shape: tuple[int, ...]) -> np.ndarray:
    """Return part of an untrusted record as finite floats of the given shape."""
    cells = np.array(values, object)
    if cells.shape != shape or not set(map(type, cells.flat)) <= {int, float}:
        raise ValueError(f"the residual model needs numbers of shape {shape}")
    array = cells.astype(float)
    if not np.isfinite(array).all():
        raise ValueError("the residual model holds a number that is not finite")
    return array
