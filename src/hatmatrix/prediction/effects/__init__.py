"""Contrasts, marginal effects and adjusted means: estimates that are weighted sums of responses."""
