"""The hint that a factor with many levels is faster to absorb than to fit as dummies."""

from hatmatrix.errors import quote
from hatmatrix.formula.design import Design, unwrap_factor

MIN_NOTED_LEVELS, MIN_WARNED_LEVELS = 500, 2_000


def make_absorption_hint(design: Design, min_levels: int) -> str | None:
    """Return the hint if a main effect has at least `min_levels` levels."""
    if len(design.names) < min_levels - 1:
        return None
    main_effects = (term[0] for term in design.formula.terms if len(term) == 1)
    counts = {unwrap_factor(v): len(design.levels.get(v.text, ())) for v in main_effects}
    factor = max(counts, key=counts.__getitem__, default=None)
    if factor is None or counts[factor] < min_levels:
        return None
    return (
        f"{quote(factor.label)} has {counts[factor]:,} levels, and dummies cost the cube of their "
        f"number. Absorbing it, as in 'y ~ x | {factor.text}', gives the same slopes much faster."
    )
