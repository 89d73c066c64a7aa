"""Hypothesis tests and confidence regions."""
