"""Readers from file bytes to typed partitions. The rules are in docs/files.md."""

from hatmatrix.data.readers.options import File, Role

__all__ = ["File", "Role"]
