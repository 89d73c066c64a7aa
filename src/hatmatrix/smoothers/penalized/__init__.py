"""Least squares with a quadratic penalty."""
