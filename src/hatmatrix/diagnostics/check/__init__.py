"""Tests for misspecification of the mean, and of the other classical assumptions."""

from hatmatrix.diagnostics.check.result import Check

__all__ = ["Check"]
