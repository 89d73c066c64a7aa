"""JSON-compatible records for model files. Reading one validates every type and shape."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

FORMAT_VERSION = 2
_MAX_INLINE_SIZE = 10_000
type Shape = tuple[int | None, ...]


def to_json_compatible(value: Any) -> Any:
    """Return a value in JSON's types. Numbers that JSON lacks become "nan", "inf" and "-inf"."""
    if isinstance(value, Mapping):
        return {key: to_json_compatible(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        if value.size <= _MAX_INLINE_SIZE:
            return {
                "shape": list(value.shape),
                "values": to_json_compatible(value.ravel().tolist()),
            }
        contiguous = np.ascontiguousarray(value, "<f8" if value.dtype.kind == "f" else "<i8")
        return {"shape": list(value.shape), "base64": base64.b64encode(contiguous.data).decode()}
    if isinstance(value, list | tuple):
        return [to_json_compatible(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class Record:
    """Untrusted fields. A missing or invalid one raises a ValueError that names it.

    `version` is the format version that wrote the fields, and nested records inherit it.
    """

    def __init__(self, fields: Any, path: str = "the file", version: int = FORMAT_VERSION) -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"{path} is not an object")
        self.fields: dict[str, Any] = fields
        self.version = version
        self._path = path

    def has(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def get_record(self, key: str) -> Record:
        return Record(self.fields.get(key), key, self.version)

    def get_records(self, key: str) -> list[Record]:
        return [Record(fields, key, self.version) for fields in self.get(key, list)]

    def get[T](self, key: str, kind: type[T]) -> T:
        return self._validate_type(self.fields.get(key), kind, key)

    def get_optional[T](self, key: str, kind: type[T]) -> T | None:
        return self.get(key, kind) if self.has(key) else None

    def get_tuple[T](self, key: str, kind: type[T]) -> tuple[T, ...]:
        return tuple(self._validate_type(item, kind, key) for item in self.get(key, list))

    def get_mapping[T](self, key: str, kind: type[T]) -> dict[str, T]:
        return {
            name: self._validate_type(item, kind, key) for name, item in self.get(key, dict).items()
        }

    def get_floats(self, key: str, shape: Shape, finite: bool = True) -> np.ndarray:
        """Return an array of this shape, in which None stands for any length."""
        array = self._decode_array(key, shape, float)
        self.check(not finite or np.isfinite(array).all(), key)
        return array

    def get_integers(self, key: str, shape: Shape, start: int, stop: int) -> np.ndarray:
        array = self._decode_array(key, shape, int)
        self.check(((start <= array) & (array < stop)).all(), key)
        return array

    def check(self, condition: Any, key: str) -> None:
        if not condition:
            raise ValueError(f"{key} in {self._path} is missing or invalid")

    def _validate_type[T](self, value: Any, kind: type[T], key: str) -> T:
        if kind is float and (type(value) is int or value in ("nan", "inf", "-inf")):
            value = float(value)
        self.check(type(value) is kind, key)
        return value

    def _decode_array(self, key: str, shape: Shape, kind: type) -> np.ndarray:
        array_record = self.get_record(key)
        actual_shape = array_record.get_tuple("shape", int)
        self.check(len(actual_shape) == len(shape), key)
        self.check(
            all(
                k >= 0 and expected in (None, k)
                for k, expected in zip(actual_shape, shape, strict=True)
            ),
            key,
        )
        if array_record.has("base64"):
            raw = base64.b64decode(array_record.get("base64", str), validate=True)
            flat = np.frombuffer(raw, "<f8" if kind is float else "<i8")
        else:
            flat = np.array(array_record.get_tuple("values", kind), kind)
        self.check(flat.size == math.prod(actual_shape), key)
        return flat.astype(kind).reshape(actual_shape)
