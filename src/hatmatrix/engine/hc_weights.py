"""The per-row weights of the HC covariance estimators.

Only arithmetic operators are used, so NumPy runs it on arrays and the kernels on scalars.
"""

from typing import Any

# Above this leverage, a residual is only rounding error.
UNIT_LEVERAGE_THRESHOLD = 1 - 1e-10


def compute_hc_weights(
    residual: Any, leverage: Any, weight: Any, count: Any, power: int, leverage_threshold: float
) -> tuple[Any, Any, Any, Any]:
    """Return the factors of four sums over rows.

    With a the influence of the row on a coefficient, A² = w a² / (1 - h)^power and G the matrix
    of Satterthwaite's approximation, they give:

    - times a², the variance: A² w e²
    - times a², the trace of G: A² (1 - h)
    - times a⁴, a bound on the trace of G² over rows up to `leverage_threshold`: A⁴ (1 - h)
    - alone, the weighted squared leave-one-out residual

    A unit-leverage row contributes nothing.
    """
    complement = 1.0 - leverage
    inverse = (leverage < UNIT_LEVERAGE_THRESHOLD) / (abs(complement) + 1e-300)
    inverse_squared = inverse * inverse
    inflation = weight * (
        inverse_squared if power == 2 else inverse if power == 1 else inverse * complement
    )
    squared = count * weight * residual * residual
    trace = count * inflation * complement
    return (
        squared * inflation,
        trace,
        trace * inflation * (leverage <= leverage_threshold),
        squared * inverse_squared,
    )


def compute_leverage_inflation(leverage: Any, power: Any) -> Any:
    """Return 1 / (1 - h)^power, or zero for a unit-leverage row."""
    return (leverage < UNIT_LEVERAGE_THRESHOLD) / (abs(1 - leverage) ** power + 1e-300)
