"""The results of fits: immutable facades, whose methods each delegate."""
