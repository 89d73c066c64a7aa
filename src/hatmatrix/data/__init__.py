"""Sources of rows: frames, mappings of arrays and files."""
