"""The files and directories that a source was opened from."""

import os
import re
from collections.abc import Sequence
from functools import cached_property


class Provenance:
    """Lets a writer avoid overwriting an input, or disclosing the directory that holds one.

    Attributes
    ----------
    paths : list of str
        Absolute paths of the files and directories as passed; "-" is standard input.
    display_names : sequence of str
        Each file's name in notes and error messages, which may include directories.
    """

    def __init__(
        self, paths: Sequence[str | os.PathLike[str]] = (), display_names: Sequence[str] = ()
    ) -> None:
        self.paths = [_make_absolute(os.fsdecode(path)) for path in paths]
        self.display_names = display_names

    def strip_directories(self, text: str) -> str:
        """Replace each display name in `text` by its base name."""
        return self._pattern.sub(lambda match: os.path.basename(match[0]), text)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        names = sorted(filter(os.path.dirname, self.display_names), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)) or "(?!)")


def _make_absolute(path: str) -> str:
    # Not os.path.abspath, which would resolve ".." without following symbolic links.
    path = path if os.path.exists(path) else os.path.expanduser(path)
    return path if path == "-" or os.path.isabs(path) else os.path.join(os.getcwd(), path)
