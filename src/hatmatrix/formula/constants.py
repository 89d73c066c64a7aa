"""Interpret a constant in a formula in the type of the column that it is compared with."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from hatmatrix.data.categorical import Level, to_level
from hatmatrix.data.columns import Kind, Values
from hatmatrix.data.metadata import NO_METADATA, ColumnMetadata
from hatmatrix.data.times import parse_timestamp
from hatmatrix.errors import quote
from hatmatrix.formula.arguments import InvalidArgumentError
from hatmatrix.formula.recoding import Imputation
from hatmatrix.formula.splines import State
from hatmatrix.formula.syntax import Node


class States(dict[str, State]):
    """The state of each transform by its text, and the training type of each input column.

    `kept_levels` holds the levels of each factor whose rare levels are merged, by its text.
    """

    def __init__(
        self, kinds: Mapping[str, Kind] = {}, metadata: Mapping[str, ColumnMetadata] = {}
    ) -> None:
        self.kinds, self.metadata = kinds, metadata
        self.imputation = Imputation()
        self.kept_levels: Mapping[str, Collection[Level]] = {}

    def get_metadata(self, node: Node) -> ColumnMetadata:
        """Return the metadata of the column that `node` is, within any ``I()`` or ``C()``."""
        while node.is_call_to("I", "C"):
            node = node.children[0]
        return self.metadata.get(node.name, NO_METADATA) if node.kind == "name" else NO_METADATA

    def get_float_type(self, node: Node, columns: Mapping[str, Values]) -> Any:
        """Return the coarser of the training and the current dtype of `node`, if below float64."""
        while node.is_call_to("I", "C", "abs") or (node.kind == "prefix" and node.value != "!"):
            node = node.children[0]
        metadata = self.get_metadata(node)
        if node.kind != "name" or metadata.is_format_1:
            return None
        dtypes = (metadata.float_type, getattr(columns.get(node.name), "dtype", None))
        return next(
            (t for t in (np.float16, np.float32) if any(t == np.dtype(d) for d in dtypes)), None
        )

    def parse_date(self, node: Node, text: str) -> float:
        """Return `text`, which is compared with `node`, as days in the time zone of its column."""
        names = [inner.name for inner in node.iter_nodes() if inner.name in self.kinds]
        dates = [name for name in names if self.kinds[name] == "date"]
        metadata = self.metadata.get((*dates, *names, "")[0], NO_METADATA)
        if names and not dates and not metadata.is_format_1:
            raise InvalidArgumentError(
                f"the text {quote(text)} is compared with {quote(node.label)}, which holds no "
                "dates. Write a number without quotes, or convert the column to dates"
            )
        try:
            return parse_timestamp(text, metadata)
        except ValueError:
            raise InvalidArgumentError(
                f"the text {quote(text)} is not an ISO 8601 date. Write it as '2024-01-31'"
            ) from None

    def resolve_levels(self, node: Node, constant: Any, columns: Mapping[str, Values]) -> list[Any]:
        """Return the levels of `node`, taken as a factor, that `constant` stands for."""
        while node.is_call_to("I", "C"):
            node = node.children[0]
        metadata = self.get_metadata(node)
        kind = self.kinds.get(node.name) if node.kind == "name" else None
        if labels := metadata.value_labels:
            codes = [code for code, label in labels.items() if label == constant] or [constant]
            if kind != "category":
                return codes
            texts = [code for code in codes if isinstance(code, str)]
            return [*(labels.get(code, code) for code in codes), *texts]
        if isinstance(constant, str) and kind == "date" and not metadata.is_format_1:
            return [self.parse_date(node, constant)]
        if isinstance(constant, float) and (float_type := self.get_float_type(node, columns)):
            return [to_level(round_to_type(constant, float_type)[()])]
        return [constant]


def round_to_type(values: Any, float_type: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(float_type, copy=False)
