"""64-bit keys for the levels of a factor, and their codes. Both are the same in every release."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from typing import Any

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Values, find_missing
from hatmatrix.data.integers import compute_group_keys, convert_python_numbers
from hatmatrix.data.text import LazyLevels
from hatmatrix.engine.factorize import factorize_keys
from hatmatrix.engine.hashing import mix_bits
from hatmatrix.engine.kernels import level_codes
from hatmatrix.errors import DataError, quote
from hatmatrix.formula.absorbed import AbsorbedFactor
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator
from hatmatrix.formula.syntax import Node


class KeyReader:
    """Evaluates the keys and slopes of factors on the columns of a block.

    Attributes
    ----------
    is_text : dict
        By the text of a key, whether its training levels are text. New levels are converted.
    slope_scaling : ndarray of shape (2, slopes)
        The centres and the scales of the slope variables, which condition the system.
    """

    def __init__(self, design: Design, factors: Sequence[AbsorbedFactor]) -> None:
        self.design, self.factors = design, factors
        self.is_text: dict[str, bool] = {}
        self.slopes = list(dict.fromkeys(slope for factor in factors for slope in factor.slopes))
        self.slope_scaling = np.outer([0.0, 1.0], np.ones(len(self.slopes)))
        self._hashed: dict[Node, tuple[Any, np.ndarray]] = {}

    @property
    def keys(self) -> list[Node]:
        return [key for factor in self.factors for key in factor.keys]

    @property
    def is_plain(self) -> bool:
        """Whether every key is a column, and there are no slopes."""
        return not self.slopes and all(key.kind == "name" for key in self.keys)

    def infer_encoding(self, columns: Mapping[str, Values]) -> None:
        """Set `is_text` and `slope_scaling` from some training rows."""
        for key in self.keys:
            if isinstance(values := self.evaluate(key, columns), Categorical) and values.levels:
                self.is_text[key.text] = _has_text(values.levels)
        for k, slope in enumerate(self.read_slopes(columns)):
            if len(finite := slope[np.isfinite(slope)]):
                centre = np.median(finite)
                self.slope_scaling[:, k] = centre, np.abs(finite - centre).max() or abs(centre) or 1

    def evaluate(self, node: Node, columns: Mapping[str, Values]) -> Values:
        if node.kind == "name":
            values = columns[node.name]
        else:
            values = Evaluator(columns, self.design.states).evaluate(node)
        if not isinstance(values, Categorical) and np.ndim(values) != 1:
            raise DataError(f"{quote(node.label)} is absorbed, so it must be a single column.")
        return values

    def read_keys(self, factor: AbsorbedFactor, columns: Mapping[str, Values]) -> np.ndarray:
        """The key of a row with a missing value is arbitrary."""
        return reduce(combine_keys, (self._compute_keys(node, columns) for node in factor.keys))

    def read_slopes(self, columns: Mapping[str, Values]) -> list[np.ndarray]:
        evaluator = Evaluator(columns, self.design.states)
        slopes = [evaluator.evaluate_numeric(slope) for slope in self.slopes]
        for node, values in zip(self.slopes, slopes, strict=True):
            if np.ndim(values) != 1:
                raise DataError(f"the slope variable {quote(node.label)} must be a single column.")
        return slopes

    def read_variables(self, columns: Mapping[str, Values]) -> np.ndarray:
        """Return ones, and then each standardized slope variable."""
        centres, scales = self.slope_scaling[..., None]
        slopes = (np.array(self.read_slopes(columns)) - centres) / scales
        return np.vstack([np.ones(slopes.shape[1]), slopes])

    def find_undefined(self, columns: Mapping[str, Values]) -> dict[Node, np.ndarray]:
        """Return the mask of the rows in which each key is missing or each slope not finite."""
        masks = {
            n: ~np.isfinite(z) for n, z in zip(self.slopes, self.read_slopes(columns), strict=True)
        }
        for node in self.keys:
            if (mask := find_missing(self.evaluate(node, columns))) is not None:
                masks[node] = mask
        return {node: mask for node, mask in masks.items() if mask.any()}

    def _compute_keys(self, node: Node, columns: Mapping[str, Values]) -> np.ndarray:
        values = self.evaluate(node, columns)
        if not isinstance(values, Categorical):
            return _to_read_only(compute_group_keys(values))
        # The blocks of a categorical column share its levels.
        levels, keys = self._hashed.get(node, (None, None))
        if levels is not values.levels or keys is None:
            is_text = self.is_text.get(node.text) or _has_text(values.levels)
            keys = np.append(_hash_levels(values.levels, self.is_text.get(node.text, is_text)), 0)
            self._hashed[node] = values.levels, keys
        return _to_read_only(keys.take(values.codes))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hashed": {}}


def _to_read_only(keys: np.ndarray) -> np.ndarray:
    """Frames give read-only arrays, for which Numba would compile each kernel again."""
    view = np.ascontiguousarray(keys).view()
    view.flags.writeable = False
    return view


def combine_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    mixed = mix_bits(first.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15))
    return _to_read_only(mix_bits(mixed + second.view(np.uint64)).view(np.int64))


def _has_text(levels: Sequence[Any]) -> bool:
    return isinstance(levels, LazyLevels) or any(isinstance(level, str) for level in levels)


def _parse_number(level: Any) -> Any:
    for convert in (int, float) if isinstance(level, str) else ():
        with suppress(ValueError):
            return convert(level)
    return None if isinstance(level, str) else level


def _hash_levels(levels: Sequence[Any], is_text: bool) -> np.ndarray:
    if not is_text:
        return compute_group_keys(convert_python_numbers([*map(_parse_number, levels)]))
    if isinstance(levels, LazyLevels):
        series = levels.series
        data, lengths = series.str.join("").item().encode(), series.str.len_bytes().to_numpy()
    else:
        texts = [str(level).encode(errors="surrogatepass") for level in levels]
        data, lengths = b"".join(texts), np.fromiter(map(len, texts), np.int64, len(texts))
    keys = level_codes.hash_texts(np.frombuffer(data, np.uint8), lengths.astype(np.int64))
    return keys.view(np.int64)


class LevelIndex:
    """Maps the key ``keys[code]`` to `code`, and any other key to -1."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys

    def __len__(self) -> int:
        return len(self.keys)

    def find_codes(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        low, table = self._table
        if low is None:
            level_codes.find_by_hash(keys, self.keys, table, out)
        else:
            level_codes.find_in_range(keys, low, table, out)
        return out

    @cached_property
    def _table(self) -> tuple[int | None, np.ndarray]:
        low, high = int(self.keys.min()), int(self.keys.max())
        if _is_dense_range(low, high, 4 * len(self)):
            table = np.full(high - low + 1, -1, np.int32)
            table[self.keys - low] = np.arange(len(self), dtype=np.int32)
            return low, table
        table = np.full(2 << len(self).bit_length(), -1, np.int32)
        level_codes.fill_hash_table(self.keys, table)
        return None, table


def _is_dense_range(low: int, high: int, count: int) -> bool:
    return high - low < 2 * count + 10_000


def index_levels(parts: Sequence[np.ndarray], out: np.ndarray) -> tuple[LevelIndex, np.ndarray]:
    """Write the codes of the concatenated keys to `out`. Return their index and their counts."""
    low, high = min(int(keys.min()) for keys in parts), max(int(keys.max()) for keys in parts)
    if not _is_dense_range(low, high, len(out)):
        keys = np.concatenate(parts)
        rows, out[:] = factorize_keys(keys)
        return LevelIndex(keys[rows]), np.bincount(out)
    table, start = np.zeros(high - low + 1, np.int32), 0
    for keys in parts:
        level_codes.count_keys(keys, low, table)
    present = np.flatnonzero(table)
    counts = table[present].astype(np.int64)
    table[present] = np.arange(len(present), dtype=np.int32)
    for keys in parts:
        level_codes.find_in_range(keys, low, table, out[start : (start := start + len(keys))])
    return LevelIndex(present + low), counts
