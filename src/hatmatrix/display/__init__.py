"""Plain tables and summaries, for terminals and notebooks."""
