"""How well a fit does, overall and row by row."""
