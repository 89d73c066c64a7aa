"""Array operations that choose between a NumPy implementation and a compiled kernel."""
