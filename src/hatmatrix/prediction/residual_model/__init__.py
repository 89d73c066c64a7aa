"""The conditional distribution of the residuals of a fit (docs/intervals.md)."""
