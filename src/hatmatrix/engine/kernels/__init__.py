"""Compiled loops. Importing any of them loads Numba, so callers import them lazily."""
