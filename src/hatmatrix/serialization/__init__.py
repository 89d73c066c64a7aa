"""The model file, from and to plain records. Its format is described in docs/model-file.md."""
