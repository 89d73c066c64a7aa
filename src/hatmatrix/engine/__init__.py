"""Blocks of rows, the accumulators that summarize them, and the driver that runs a pass."""
