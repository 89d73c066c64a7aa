"""The settings that a user chooses: what to fit, as opposed to what was fitted."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar, Self

from hatmatrix.errors import UnknownOptionError, quote, suggest_name, validate_integer
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.operator import Operator


class Smoother(ABC):
    """Frozen settings. One that is None is chosen from the data."""

    streams: ClassVar[bool] = False
    """Whether it fits in passes over the rows, without holding them."""
    fits_smooths: ClassVar[bool] = False
    """Whether its formula may have ``s()`` and ``te()`` terms."""
    complexity_rank: ClassVar[int] = 0
    """Above 0 if its structure is learned from the response, which its effective df omit."""

    def __new__(cls, *values: Any, **settings: Any) -> Self:
        """Suggest the nearest name for an unknown setting, which the dataclass would not."""
        known = getattr(cls, "__dataclass_fields__", settings)
        for setting in settings.keys() - known.keys():
            raise UnknownOptionError(
                f"{cls.__name__} has no setting {quote(setting)}. {suggest_name(setting, known)}"
            )
        return super().__new__(cls)

    @abstractmethod
    def fit(self, rows: ModelFrame) -> Operator:
        """Tune the settings that are None, and return the fitted operator."""

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def with_settings(self, changes: Mapping[str, Any]) -> Self:
        return type(self)(**{**self.as_dict(), **changes})

    @property
    def name(self) -> str:
        """Its class and any settings that are not the defaults, as in "KNN(k=5)"."""
        kind = type(self)
        changed = {k: v for k, v in self.as_dict().items() if v != getattr(kind, k, None)}
        settings = ", ".join(f"{k}={v}" for k, v in changed.items())
        return f"{kind.__name__}({settings})" if settings else kind.__name__

    def _validate_integer(self, name: str, minimum: int, maximum: int = 2**31 - 1) -> None:
        """Validate an integer setting, and convert it to `int`."""
        value, optional = getattr(self, name), getattr(type(self), name) is None
        if value is not None or not optional:
            otherwise = ", or leave it out to have it chosen" * optional
            object.__setattr__(
                self, name, validate_integer(name, value, minimum, maximum, otherwise)
            )


def is_number(value: object) -> bool:
    """Return whether a setting is a finite number. True and False are not."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
