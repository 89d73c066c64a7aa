"""Generalized least squares, as block transforms that whiten the errors."""
