"""Absorbed fixed effects: the projection off indicator columns that are never built."""
